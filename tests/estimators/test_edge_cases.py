"""Degenerate, extreme and invalid input, and the conventions of `fit`."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dense import compute_rms

from vacua import KernelLearningClassifier, KernelLearningRegressor
from vacua.solvers import Solver

RNG = np.random.default_rng(0)
X, X_TEST = RNG.normal(size=(2, 120, 3))


def compute_truth(X):
    return np.sin(X[:, 0]) + X[:, 1]


Y = compute_truth(X) + RNG.normal(size=120) / 20


@pytest.mark.parametrize(
    "transform_inputs",
    [
        lambda X: np.column_stack([X, np.full(len(X), 0.1), np.full(len(X), np.nan)]),
        lambda X: np.column_stack([X, X[:, 0], X[:, 0] - X[:, 1]]),
        lambda X: X * [1e-6, 1e6, 1],
        lambda X: X * [1e-100, 1e100, 1],
        lambda X: X + 1.7e9,
        lambda X: X.astype(np.float32),
        lambda X: X.tolist(),
        lambda X: pl.DataFrame(X),
        lambda X: np.column_stack([X, np.where(X[:, 2] == X[:, 2].max(), 1e12, X[:, 2])]),
    ],
    ids=[
        "constant",
        "collinear",
        "units",
        "extremes",
        "offset",
        "float32",
        "lists",
        "polars",
        "outlier",
    ],
)
@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("short_training")
def test_the_fit_is_robust_to_the_encoding_of_the_inputs(transform_inputs):
    model = KernelLearningRegressor().fit(transform_inputs(X), Y)
    assert compute_rms(model.predict(transform_inputs(X_TEST)) - compute_truth(X_TEST)) < 0.1
    assert model.feature_importances_.sum() == pytest.approx(1)


@pytest.mark.parametrize("gap", [0, 1e-12])
def test_duplicate_and_near_duplicate_rows(gap):
    model = KernelLearningRegressor().fit(np.vstack([X, X + gap]), np.append(Y, compute_truth(X)))
    assert compute_rms(model.predict(X_TEST) - compute_truth(X_TEST)) < 0.1


@pytest.mark.parametrize(
    "rows", [X, X[:1], np.ones((120, 3))], ids=["target", "one row", "columns"]
)
@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("short_training")
def test_constant_data_gives_the_mean(rows):
    y = np.full(120, 7.3) if rows is X else Y[: len(rows)]
    model = KernelLearningRegressor().fit(rows, y)
    np.testing.assert_allclose(model.predict(X_TEST), y.mean())
    assert model.rank_ == 0
    assert np.isfinite(model.predict_interval(X_TEST)).all()
    assert not model.metric_.any()
    assert model.parts_[0].share == 1


def test_one_constant_target_among_others():
    prediction = KernelLearningRegressor().fit(X, np.column_stack([Y, 0 * Y + 2])).predict(X_TEST)
    assert compute_rms(prediction[:, 0] - compute_truth(X_TEST)) < 0.1
    np.testing.assert_allclose(prediction[:, 1], 2)


@pytest.mark.usefixtures("short_training")
def test_far_more_columns_than_rows_needs_no_square_array():
    rng = np.random.default_rng(1)
    factors = rng.normal(size=(80, 2))
    X_wide = factors @ rng.normal(size=(2, 6000)) + rng.normal(size=(80, 6000))
    tracemalloc.start()
    model = KernelLearningClassifier().fit(X_wide[:50], factors[:50, 0] > 0)
    assert model.transform(X_wide).shape == (80, model.rank_)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 6000**2
    assert model.score(X_wide[50:], factors[50:, 0] > 0) > 0.85


@pytest.mark.usefixtures("short_training")
def test_weights_are_counts_and_order_does_not_matter():
    counts = np.arange(120) % 3
    order = np.random.default_rng(1).permutation(counts.sum())
    repeated = KernelLearningRegressor().fit(X.repeat(counts, 0)[order], Y.repeat(counts)[order])
    weighted = KernelLearningRegressor().fit(X, Y, counts)
    np.testing.assert_array_equal(weighted.predict(X_TEST), repeated.predict(X_TEST))


def test_few_distinct_rows_give_their_class_frequencies():
    rows = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], 200, axis=0)
    y = np.tile(np.arange(200), 4) < np.repeat([20, 160, 140, 60], 200)
    probabilities = KernelLearningClassifier().fit(rows, y).predict_proba(rows[::200])
    np.testing.assert_allclose(probabilities[:, 1], [0.1, 0.8, 0.7, 0.3], atol=0.05)


@pytest.mark.usefixtures("short_training")
def test_a_seed_fixes_the_result_and_leaves_global_state_alone():
    rows, state = np.random.default_rng(2).normal(size=(700, 3)), np.random.get_state()[1].copy()  # noqa: NPY002
    a, b = (KernelLearningRegressor(random_state=3).fit(rows, abs(rows[:, 0])) for _ in range(2))
    np.testing.assert_array_equal(a.predict(X_TEST), b.predict(X_TEST))
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002
    single_predictions = [a.predict(row[None])[0] for row in X_TEST]
    np.testing.assert_allclose(single_predictions, a.predict(X_TEST), atol=1e-8)
    assert a.predict(X_TEST[:0]).shape == (0,)


@pytest.mark.usefixtures("short_training")
def test_integer_targets_are_not_treated_as_classes():
    prediction = KernelLearningRegressor().fit(X, Y.round().astype(int)).predict(X_TEST)
    assert (prediction != prediction.round()).any()


@pytest.mark.usefixtures("short_training")
def test_a_failed_fit_keeps_the_earlier_one():
    model = KernelLearningRegressor(metric="scalar").fit(X, Y)
    before = model.predict(X_TEST)
    with pytest.raises(ValueError, match="infinite"):
        model.fit(X + np.inf, Y)
    np.testing.assert_array_equal(model.predict(X_TEST), before)


@pytest.mark.usefixtures("short_training")
def test_progress_runs_from_start_to_end():
    fractions = []
    KernelLearningRegressor().fit(X, Y, progress=lambda _, fraction: fractions.append(fraction))
    assert (fractions[0], fractions[-1]) == (0, 1)
    assert np.diff(fractions).min() > -0.01


@pytest.mark.usefixtures("short_training")
def test_progress_names_the_solve_before_it_starts(monkeypatch):
    stages, stages_at_solves = [], []
    condition = Solver.condition

    def record_stage(*arguments, **options):
        stages_at_solves.append(stages[-1])
        return condition(*arguments, **options)

    monkeypatch.setattr(Solver, "condition", record_stage)
    KernelLearningRegressor(metric="scalar").fit(X, Y, progress=lambda s, _: stages.append(s))
    assert set(stages_at_solves) == {"solving"}


FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (FRAME.assign(b=-np.inf), Y), "'b' has an infinite value"),
        ({}, (FRAME, pd.Series(np.append(Y[1:], np.nan), name="price")), "'price' has a missing"),
        ({}, (FRAME, ["high"] * 120), "'y' must hold numbers"),
        ({}, (FRAME[:0], Y[:0]), "no rows"),
        ({}, (FRAME, Y[1:]), "120 rows"),
        ({}, (FRAME.set_axis(["a", "a", "c"], axis=1), Y), "2 columns named 'a'"),
        ({}, (FRAME, Y, -np.ones(120)), "sample_weight has a negative"),
        ({}, (FRAME, Y, None, [1] * 120), "one group"),
        ({"lam": 0}, (FRAME, Y), "lam"),
        ({"metric": -np.eye(3)}, (FRAME, Y), "semi-definite"),
        ({"metric": "round"}, (FRAME, Y), "metric must be"),
        ({"criterion": "aic"}, (FRAME, Y), "criterion must be"),
        ({"kernel": "rbf"}, (FRAME, Y), "kernel must be"),
        ({"solver": "lu"}, (FRAME, Y), "solver must be"),
    ],
)
def test_bad_input_names_its_cause(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        KernelLearningRegressor(**options).fit(*arguments)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"] * 120, "'kind' has only one class"),
        (["a", None] * 60, "'kind' has a missing"),
        (Y, "continuous"),
    ],
)
def test_bad_classes_name_their_cause(labels, message):
    with pytest.raises(ValueError, match=message):
        KernelLearningClassifier().fit(FRAME, pd.Series(labels, name="kind"))


@pytest.mark.usefixtures("short_training")
def test_class_weights_multiply_the_odds():
    labels = np.where(Y[:40] > 1, "rare", "usual")
    model = KernelLearningClassifier(metric="scalar").fit(X[:40], labels)
    odds = np.divide(*model.predict_proba(X_TEST).T)
    balance = np.mean(labels == "usual") / np.mean(labels == "rare")
    for weights, factor in (({"rare": 5}, 5), ("balanced", balance)):
        probabilities = (
            model.set_params(class_weight=weights).fit(X[:40], labels).predict_proba(X_TEST)
        )
        np.testing.assert_allclose(np.divide(*probabilities.T), factor * odds)
    for weights, message in (
        ({"Rare": 5}, "names 'Rare'"),
        ({"rare": -1}, "negative"),
        (2, "dict"),
    ):
        with pytest.raises(ValueError, match=message):
            model.set_params(class_weight=weights).fit(X[:40], labels)
