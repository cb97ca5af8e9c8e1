"""How rows are assigned to folds, and how members are learned and weighted."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from vacua import KernelLearningRegressor
from vacua.backends.threads import use_single_thread
from vacua.ensemble.preparation import InputRows, prepare_dataset
from vacua.ensemble.stacking import compute_significance, compute_stacking_weights
from vacua.landscape.variogram import detect_fine_scales
from vacua.learning.config import TrainingConfig
from vacua.likelihoods import GaussianLikelihood
from vacua.preprocessing.schema import Schema
from vacua.preprocessing.shrinkage import estimate_variance_components


def prepare_rows(X, y, weights=None, groups=None):
    schema = Schema.from_table(X)
    weights = np.ones(len(y)) if weights is None else weights
    rows = InputRows(schema, schema.parse_table(X), y[:, None], weights, groups, labels=None)
    return prepare_dataset(rows, GaussianLikelihood(), TrainingConfig(), np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(8))
def test_duplicates_and_groups_share_a_fold_and_no_weight_is_lost(seed):
    rng = np.random.default_rng(seed)
    n, d, copy_count = rng.integers(40, 200), rng.integers(2, 30), rng.integers(2, 5)
    rows = np.tile(rng.normal(size=(n, d + 1)), (copy_count, 1))
    rows += 10.0 ** rng.integers(-9, -3) * rng.normal(size=rows.shape)
    groups, weights = np.arange(len(rows)) // 2 if seed % 2 else None, rng.uniform(1, 2, len(rows))
    dataset = prepare_rows(rows[:, 1:], rows[:, 0], weights, groups).dataset
    folds = dataset.folds[dataset.row_indices]
    assert dataset.weights.sum() == pytest.approx(weights.sum())
    assert set(folds) == set(range(5))
    if groups is None:
        assert not np.ptp(folds.reshape(copy_count, n), axis=0).any()
    else:
        assert (pd.Series(folds).groupby(groups).nunique() == 1).all()


def test_chance_replicates_reach_every_fold_and_keep_their_categories():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"shop": (np.arange(2000) % 40).astype(str)})
    dataset, encoder, *_ = prepare_rows(X, 1.0 * (rng.random(2000) < 0.5))
    assert (len(dataset.X), dataset.weights.sum(), dataset.has_replicates) == (200, 2000, True)
    assert len(np.unique(dataset.X[:, encoder.rules.index("code")])) == 40


def test_a_member_learns_nothing_from_its_held_out_fold(monkeypatch):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=100), "shop": rng.integers(45, size=100).astype(str)})
    y = np.sin(X.x.to_numpy()) + rng.normal(size=100) / 10
    monkeypatch.setattr(
        "vacua.preprocessing.splits.assign_folds", lambda unit_ids, *_: unit_ids % 5
    )

    def fit_members(y):
        model = KernelLearningRegressor()
        model.training_config = TrainingConfig(families=("flexible",))
        ensemble = model.fit(X, y).ensemble_
        return ensemble.dataset, [member.kernel.components[0].reach for member in ensemble.members]

    dataset, before = fit_members(y)
    is_in_fold = dataset.folds[dataset.row_indices] == 2
    y[is_in_fold] = np.roll(y[is_in_fold], 1)
    changes = [
        np.abs(a / b - 1)[b > 0].max() for a, b in zip(fit_members(y)[1], before, strict=True)
    ]
    # The features are scaled by all rows, which leaves a trace.
    assert changes[2] < 0.02 < 0.2 < min(np.delete(changes, 2))


def test_the_result_does_not_depend_on_the_threads():
    X = np.random.default_rng(0).normal(size=(130, 2))
    multi_threaded = KernelLearningRegressor().fit(X, np.abs(X[:, 0])).predict(X + 0.1)
    with use_single_thread():
        single_threaded = KernelLearningRegressor().fit(X, np.abs(X[:, 0])).predict(X + 0.1)
    np.testing.assert_array_equal(single_threaded, multi_threaded)


@pytest.mark.parametrize("truth", [(0.7, 0.3), (0, 1), (0.5, 0)])
def test_on_many_rows_weights_are_those_of_least_squares(truth):
    rng = np.random.default_rng(0)
    predictions = rng.normal(size=(2, 4000, 1))
    y = np.tensordot(truth, predictions, 1) + rng.normal(size=(4000, 1)) / 2
    assert compute_stacking_weights(predictions, y, np.ones(4000)) == pytest.approx(truth, abs=0.03)


def test_significance_is_the_correlation_in_standard_errors():
    a, b = np.random.default_rng(0).normal(size=(2, 50, 1))
    expected = stats.pearsonr(a[:, 0], (a + b)[:, 0])[0] * 50**0.5
    assert compute_significance(a, a + b, np.ones(50)) == pytest.approx(expected)


def test_variances_between_and_within_labels():
    rng, labels = np.random.default_rng(0), np.arange(20_000) % 4000
    weights = rng.integers(1, 5, 20_000).astype(float)
    y = 2 * rng.normal(size=4000)[labels] + 3 * rng.normal(size=20_000) / weights**0.5
    assert estimate_variance_components(labels, y, weights) == pytest.approx((4, 9), rel=0.07)


def test_the_scan_finds_a_fine_scale_and_no_coarse_one():
    rng = np.random.default_rng(0)
    X = rng.random((4000, 3))
    y = np.sin(5 * X[:, :1]) + rng.normal(size=(4000, 1)) / 2
    assert detect_fine_scales(X, y) == ()
    ((column, length),) = detect_fine_scales(X, y + np.sin(X[:, 1:2] / 0.001))
    assert column == 1
    assert 0.0005 < length < 0.003


def test_a_row_is_predicted_identically_in_any_batch_and_on_any_thread():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = KernelLearningRegressor().fit(X[:150], np.sin(X[:150, :2]) * X[:150, 2:])
    batches = [slice(start, start + size) for size in (1, 3, 16) for start in range(150, 180)]
    with ThreadPoolExecutor(4) as threads:
        predictions = list(threads.map(lambda batch: model.predict(X[batch]), batches))
    expected = model.predict(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X[:1]), expected[:1])
    for batch, prediction in zip(batches, predictions, strict=True):
        np.testing.assert_array_equal(prediction, expected[batch])
