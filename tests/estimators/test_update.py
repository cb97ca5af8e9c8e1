"""`update`: more rows under the same kernels."""

import copy
import pickle
import warnings
from pathlib import Path

import dense
import numpy as np
import pandas as pd
import pytest

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor
from vacua.ensemble import updating
from vacua.estimators import base
from vacua.kernels import Gaussian, Sobolev

# Compressed and monotonic models refuse `suggest`, which tests/export checks.
POSTERIOR_PATHS = [
    path
    for path in sorted((Path(__file__).parent / "saved").glob("*.vacua"))
    if path.stem[2:] not in ("compressed", "monotonic")
]


def make_shop_table(n, seed, names="abcd"):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.uniform(-2, 2, n), "shop": rng.choice([*names], n)})
    levels = X.shop.map({"a": 0, "b": 2, "c": -1, "d": 1, "N": 4, "M": -3})
    return X, np.sin(2 * X.x) + levels + 0.1 * rng.normal(size=n)


@pytest.fixture(scope="module")
def fitted():
    return KernelLearningRegressor().fit(*make_shop_table(80, 0))


@pytest.fixture
def without_relearning(monkeypatch):
    """Keep the kernels, although the new rows are made to contradict them."""
    monkeypatch.setattr(base, "should_relearn", lambda *_: False)


@pytest.mark.usefixtures("without_relearning")
def test_an_update_is_ridge_regression_on_all_rows_with_their_weights():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(70, 2)), np.append(np.ones(30), rng.integers(0, 6, 40))
    X[60:], new = X[25:35], rng.normal(size=(9, 2))
    y = np.sin(X[:, 0]) + (np.arange(70) >= 30) + 0.1 * rng.normal(size=70)
    model = KernelLearningRegressor(Gaussian(), np.eye(2), lam=0.01).fit(X[:30], y[:30])
    assert model.update(X[30:50], y[30:50], weights[30:50]) is model
    model.update(X[50:], y[50:], weights[50:])
    X, y, positive_weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    mean = np.average(y, weights=positive_weights)
    alpha = dense.solve_coefficients(
        Gaussian(), np.eye(2), X, y - mean, 0.01, positive_weights / 30
    )
    expected = mean + dense.compute_gram(Gaussian(), np.eye(2), new, X) @ alpha
    np.testing.assert_allclose(model.predict(new), expected, atol=1e-6)
    np.testing.assert_array_equal(np.isnan(model.loo_residuals()), weights == 0)


@pytest.mark.parametrize(("metric", "names"), [("auto", "abcd"), ("auto", "ab"), ("full", "abcd")])
def test_an_update_takes_new_categories(metric, names, tmp_path):
    model = KernelLearningRegressor(metric=metric).fit(*make_shop_table(80, 0, names))
    X, y = make_shop_table(100, 2, names + "NM")
    before = model.predict(X, return_std=True)[1]
    model.update(*make_shop_table(40, 1, "NM"))
    new = X.shop.isin([*"NM"])
    assert dense.compute_rms((model.predict(X) - y)[new]) < 0.4
    assert dense.compute_rms((model.predict(X) - y)[~new]) < 0.25
    assert (model.predict(X, return_std=True)[1] < before)[new].mean() > 0.9
    assert model.get_support().all()
    vacua.save(model, tmp_path / "model")
    loaded = vacua.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_interval(X), model.predict_interval(X))


def test_a_failed_update_changes_nothing(fitted):
    model, (X, y) = pickle.loads(pickle.dumps(fitted)), make_shop_table(10, 1, "aN")
    before, expected = dict(vars(model)), model.predict_interval(X)
    for rows, message in [
        ((X[["x"]], y), "lacks 1 of the columns"),
        ((X, y.mask(y.index == 3)), "missing value .* row 3"),
        ((X, np.ones((10, 2))), "1 target"),
        ((X.assign(x=np.inf), y), "infinite"),
        ((X, y, -np.ones(10)), "negative"),
        ((X, y, None, np.arange(10)), "knows no groups"),
        ((X[:0], y[:0]), "no rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.update(*rows)
    # The warning about an outlier is the last step before the model changes.
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="mistyped"):
        model.update(X, y.mask(y.index == (X.shop == "a").idxmax(), 1e4))
    assert all(value is before[name] for name, value in vars(model).items())
    assert model.encoder_.columns[1].categories == tuple("abcd")
    np.testing.assert_array_equal(model.predict_interval(X), expected)


def test_an_outlier_among_the_new_rows_is_excluded(fitted):
    (X, y), model = make_shop_table(20, 1), copy.copy(fitted)
    model.update(X, y.mask(y.index == 7, 100))
    assert model.wild_rows_.tolist() == [87]
    assert np.std(model.predict(X) - y) < 0.2
    assert np.mean(model.predict(X) - y) == pytest.approx(0, abs=0.15)
    assert copy.copy(fitted).update(X[:1], [-500.0]).wild_rows_.tolist() == [80]


def test_a_classifier_learns_a_new_category_and_refuses_a_new_class():
    X, y = make_shop_table(120, 0, "ab")
    model = KernelLearningClassifier().fit(X, np.where(y > 1, "yes", "no"))
    new = make_shop_table(40, 1, "M")[0]
    assert (model.predict(new) == "yes").mean() < 0.8
    assert (model.update(new, ["yes"] * 40).predict(make_shop_table(30, 2, "M")[0]) == "yes").all()
    with pytest.raises(ValueError, match="new class 'maybe' at row 1"):
        model.update(new[:2], ["no", "maybe"])


def test_groups_get_their_intercepts():
    rng = np.random.default_rng(0)
    X, groups = rng.normal(size=(96, 1)), np.arange(96) // 6
    y = 3 * X[:, 0] + np.append(rng.normal(size=15), 2)[groups] + 0.1 * rng.normal(size=96)
    model = KernelLearningRegressor(metric="scalar").fit(X[:90], y[:90], groups=groups[:90])
    with pytest.raises(ValueError, match="need groups"):
        model.update(X[90:], y[90:])
    model.update(X[90:], y[90:], groups=groups[90:])
    assert dense.compute_rms(model.predict(X, groups=groups) - y) < 0.15
    assert dense.compute_rms((model.predict(X) - y)[90:]) > 1


def test_targets_are_matched_by_name_and_may_be_missing():
    X, y = make_shop_table(90, 0, "ab")
    Y = pd.DataFrame({"up": y, "down": -3 * y})
    model = KernelLearningRegressor(metric="diagonal").fit(X[:50], Y[:50])
    new, y_new = make_shop_table(30, 1, "N")
    model.update(new, pd.DataFrame({"down": -3 * y_new, "up": np.nan}))
    assert len(model.ensemble_.target_groups) == 2
    assert dense.compute_rms(model.predict(new)[:, 1] + 3 * y_new) < 0.5
    assert dense.compute_rms(model.predict(X[50:]) - Y[50:].to_numpy()) < 0.5


@pytest.mark.usefixtures("without_relearning")
def test_target_means_keep_their_orientation_as_the_principal_axes_rotate():
    X, y = make_shop_table(300, 0)
    other = X.shop.map({"a": 1.5, "b": 0, "c": 0, "d": -1.5}).to_numpy()
    Y = np.column_stack([y, other + np.where(X.index < 140, 0.3, -0.6) * y])
    model = KernelLearningRegressor().fit(X[:140], Y[:140])
    before = model.encoder_.lookup_tables
    model.update(X[140:280], Y[140:280]).update(X[280:], Y[280:])
    assert len(before) == 2
    for old, new in zip(before, model.encoder_.lookup_tables, strict=True):
        assert 0.7 < np.corrcoef(old, new)[0, 1] < 1


def test_later_rows_move_the_end_of_a_trend():
    t = np.arange(140.0)
    X = pd.DataFrame({"day": pd.Timestamp("2024-01-01") + pd.to_timedelta(t / 20, "D")})
    y = t / 5 + np.sin(t / 4) + 0.05 * np.random.default_rng(0).normal(size=140)
    model = KernelLearningRegressor().fit(X[:100], y[:100])
    before = model.predict(X, return_std=True)[1]
    mean, std = model.update(X[100::2], y[100::2]).predict(X, return_std=True)
    assert dense.compute_rms((mean - y)[:139]) < 0.1
    assert std[135] < before[135] / 3


def test_local_corrections_come_close_to_the_full_solve(monkeypatch, tmp_path):
    monkeypatch.setattr(updating, "_MAX_RESOLVED_ROWS", 1000)
    rng = np.random.default_rng(0)
    X, new = rng.random((2400, 2)), rng.random((300, 2))
    y = np.sin(20 * X[:, 0]) * np.sin(15 * X[:, 1]) + 0.1 * rng.normal(size=2400)
    options = {"kernel": Sobolev(1.5), "metric": 400 * np.eye(2), "lam": 0.01 / 2100}
    model = KernelLearningRegressor(**options).fit(X[:2100], y[:2100])
    before = model.predict(new)
    exact = copy.copy(model).set_params(solver="cholesky").update(X[2100:], y[2100:])
    model.update(X[2100:2300], y[2100:2300]).update(X[2300:], y[2300:])
    assert model.ensemble_.members[0].expansion.local
    assert not exact.ensemble_.members[0].expansion.local
    expected = exact.predict(new)
    assert dense.compute_rms(model.predict(new) - expected) < 0.3 * dense.compute_rms(
        before - expected
    )
    vacua.save(model, tmp_path / "model")
    np.testing.assert_array_equal(vacua.load(tmp_path / "model").predict(new), model.predict(new))


@pytest.mark.parametrize("path", POSTERIOR_PATHS, ids=lambda path: path.stem)
def test_released_files_support_update_and_suggest(path, tmp_path):
    model, k = vacua.load(path), np.arange(6)
    days = pd.Timestamp("2024-03-01") + pd.to_timedelta(100 * k, "D")
    X = pd.DataFrame({"size": 0.3 + k / 20, "shop": ["new", "shop 1"] * 3, "day": days})
    X = X[list(model.feature_names_in_)]
    if hasattr(model, "classes_"):
        before = model.predict_proba(X).mean(axis=0)
        label = before.argmin()
        model.update(X, model.classes_[[label] * 6])
        assert model.predict_proba(X)[:, label].mean() > before[label]
    else:
        before = model.predict(X)
        arguments = {
            "groups": {"groups": k % 2},
            "tweedie": {"groups": k % 2},
            "poisson": {"exposure": 1},
            "noise": {"noise_std": 1},
        }.get(path.stem[2:], {})
        std = np.sqrt(model.predict(X, return_cov=True)[1].diagonal()).T
        np.testing.assert_allclose(std, model.predict(X, return_std=True)[1])
        model.update(X, before + std, **arguments)
        assert model.predict(X).mean() > before.mean()
        assert len(set(model.suggest(X, 3, target=0))) == 3
    vacua.save(model, tmp_path / "model")
    np.testing.assert_equal(
        vars(vacua.load(tmp_path / "model").describe_rows(X)), vars(model.describe_rows(X))
    )


def test_rows_that_contradict_the_intervals_are_learned_again(fitted):
    X, y = make_shop_table(260, 1, "abcdN")
    y += 3 * X.x * (X.shop == "N")
    model = copy.copy(fitted).update(X[:160], y[:160])
    lower, upper = model.predict_interval(X[160:]).T
    assert np.mean((lower <= y[160:]) & (y[160:] <= upper)) > 0.8
    assert dense.compute_rms(model.predict(X[160:]) - y[160:]) < 0.25
    assert model.loo_residuals().shape == (240,)


def test_rows_that_agree_with_the_intervals_keep_the_kernels(fitted):
    model = copy.copy(fitted).update(*make_shop_table(200, 1))
    for old, new in zip(fitted.ensemble_.members, model.ensemble_.members, strict=True):
        np.testing.assert_array_equal(
            old.kernel.components[0].scales, new.kernel.components[0].scales
        )


@pytest.mark.usefixtures("short_training")
def test_classes_that_contradict_the_probabilities_are_learned_again():
    X = np.random.default_rng(0).normal(size=(600, 2))
    X[:100, 1] = 0
    y = X[:, 0] + 3 * X[:, 1] > 0
    model = KernelLearningClassifier().fit(X[:100], y[:100]).update(X[100:300], y[100:300])
    assert model.score(X[300:], y[300:]) > 0.93


def test_one_row_gives_a_wide_interval_and_an_update_then_learns():
    X, y = make_shop_table(60, 0)
    model = KernelLearningRegressor().fit(X[:1], y[:1])
    assert np.ptp(model.predict_interval(X[1:2])) > 2 * abs(y[0])
    assert model.update(X[1:], y[1:]).score(*make_shop_table(100, 1)) > 0.9
