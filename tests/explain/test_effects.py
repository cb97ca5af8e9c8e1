"""Feature effects and interactions, against known functions of correlated columns."""

import numpy as np
import pandas as pd
import pytest
from dense import compute_rms
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

import vacua
from vacua.report.landscape_plots import plot_metric

ZONE_EFFECTS = {"w": 0, "m": 1, "e": 0.2}


@pytest.fixture(scope="module")
def training_data():
    """`twin` is correlated with `a`, and `zone` with `b`. Only `b` and `on` interact."""
    rng = np.random.default_rng(0)
    n = 700
    X = pd.DataFrame({"a": rng.normal(size=n), "b": rng.uniform(-2, 2, n)})
    X["twin"] = 0.9 * X.a + 0.44 * rng.normal(size=n)
    X["on"] = rng.choice(["no", "$y^$"], n)
    X["zone"] = np.array(["w", "m", "e"])[np.digitize(X.b + rng.normal(size=n), [-0.7, 0.7])]
    X["day"] = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 340, n), "D")
    X["empty"] = np.nan
    y = np.sin(1.5 * X.a) + X.b.where(X.on != "no", 0) + X.zone.map(ZONE_EFFECTS)
    y += X.day.dt.day_of_year / 340 + (X.day.dt.day_of_week >= 5) + rng.normal(0, 0.2, n)
    return X, y


@pytest.fixture(scope="module")
def X(training_data):
    return training_data[0]


@pytest.fixture(scope="module")
def model(training_data):
    return vacua.KernelLearningRegressor().fit(*training_data)


def test_numeric_effect_is_not_attributed_to_a_correlated_column(model, X):
    curve = model.effect("a")
    expected = np.sin(1.5 * curve.value) - np.sin(1.5 * X.a).mean()
    assert list(curve) == ["value", "effect", "lower", "upper"]
    assert compute_rms(curve.effect - expected) < 0.06
    assert expected.between(curve.lower, curve.upper).mean() > 0.7
    assert 0.02 < (curve.upper - curve.lower).median() < 0.3
    assert model.effect("twin").effect.abs().max() < 0.15  # the mean of y changes by 1.5 along it


def test_band_width_is_proportional_to_the_normal_quantile(model):
    wide = model.effect("a")
    narrow = model.effect(0, level=0.5)
    width_ratios = (narrow.upper - narrow.lower) / (wide.upper - wide.lower)
    assert width_ratios.to_numpy() == pytest.approx(0.6745 / 1.6449, 1e-3)


def test_categorical_effect_excludes_a_correlated_numeric_column(model, X):
    actual = model.effect("zone").set_index("value").effect.to_dict()
    mean_effect = X.zone.map(ZONE_EFFECTS).mean()
    expected = {zone: effect - mean_effect for zone, effect in ZONE_EFFECTS.items()}
    assert actual == pytest.approx(expected, abs=0.08)


def test_date_effect_has_the_trend_without_the_weekly_cycle(model, X):
    curve = model.effect("day")
    expected = (curve.value.dt.day_of_year - X.day.dt.day_of_year.mean()) / 340
    assert np.abs(curve.effect - expected).max() < 0.15


def test_grouped_effects_differ_for_interacting_columns(model):
    curves = model.effect("b", by="on").groupby("by")
    gradients = {group: np.polyfit(curve.value, curve.effect, 1)[0] for group, curve in curves}
    assert gradients == pytest.approx({"no": 0, "$y^$": 1}, abs=0.06)
    assert model.effect("on", by="b").by.nunique() == 3


def test_interacting_pair_is_the_strongest(model, X):
    pairs = model.interactions()
    assert {pairs["first"][0], pairs["second"][0]} == {"b", "on"}
    # The interaction term is b (on − ½), with b uniform on (−2, 2). Conditioning on the zone
    # narrows the distribution that b is resampled from.
    expected = (4 / 3) ** 0.5 / 2 / model.predict(X).std()
    assert 0.6 * expected < pairs.strength[0] < 1.1 * expected
    assert pairs.strength[1] < pairs.strength[0] / 4


def test_classifier_effect_is_on_the_positive_class_probability():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 2))
    probabilities = 1 / (1 + np.exp(-2 * X[:, 0]))
    y = rng.random(900) < probabilities
    model = vacua.KernelLearningClassifier(metric="diagonal").fit(X, y)
    curve = model.effect(0)
    expected = 1 / (1 + np.exp(-2 * curve.value)) - probabilities.mean()
    assert np.abs(curve.effect - expected).max() < 0.08
    assert 0.02 < (curve.upper - curve.lower).median() < 0.15
    model.set_params(pos_label=False)
    assert model.effect(0).effect.to_numpy() == pytest.approx(-curve.effect.to_numpy())


def test_plots_show_the_frames_and_escape_mathtext(model):
    left, middle, right = Figure().subplots(1, 3)
    assert model.plot_effect("b", by="on", ax=left) is left
    curve = model.effect("b", by="on").query("by == 'no'")
    assert left.lines[1].get_xydata() == pytest.approx(curve[["value", "effect"]].to_numpy())
    model.plot_effect("on", ax=middle)
    assert {label.get_text() for label in middle.get_yticklabels()} == {"no", "$y^$"}
    model.plot_interactions(2, ax=right)
    assert [bar.get_width() for bar in right.patches] == model.interactions().strength[:2].tolist()
    left.figure.draw_without_rendering()  # would raise if $y^$ were parsed as mathtext


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "twim"}, "no column 'twim'. Did you mean 'twin'"),
        ({"column": "a", "by": "color"}, "no column 'color'. Its columns are 'a', 'b'"),
        ({"column": 7}, "7 columns, and none at position 7"),
        ({"column": "a", "by": 0}, "another column than 'a'"),
        ({"column": "empty"}, "No training row has a value in 'empty'"),
        ({"column": "a", "by": "empty"}, "a value in 'a' and 'empty'"),
        ({"column": "a", "target": "z"}, "no target 'z'"),
        ({"column": "a", "level": 90}, "level must lie between"),
    ],
)
def test_effect_rejects_invalid_arguments(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.effect(**options)


def test_plots_without_axes_each_open_a_pyplot_figure(model):
    plt.switch_backend("Agg")
    plt.close("all")
    axes = [model.plot_effect("b"), model.plot_interactions(), plot_metric(np.eye(2))]
    assert [plt.figure(number) for number in plt.get_fignums()] == [ax.figure for ax in axes]
    plt.close("all")
