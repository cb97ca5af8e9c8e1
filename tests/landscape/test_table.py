"""`table_scales` recovers known length scales, and reports none for noise."""

import numpy as np
import pandas as pd
import pytest

from vacua import datasets
from vacua.landscape import table_scales
from vacua.landscape.relevance import find_relevant_columns
from vacua.landscape.validation import HoldoutValidator
from vacua.problem import Problem


@pytest.fixture
def small_search_sample(monkeypatch):
    """Search on 300 rows, for speed."""
    monkeypatch.setattr("vacua.landscape.table._MAX_SEARCH_ROWS", 300)


def compute_sine(x, period):
    return np.sin(2 * np.pi * x / period)


def compute_optimal_length(period):
    """Return the ℓ that maximizes ℓ exp(−(πℓ/period)²), a Gaussian kernel's response to a sine."""
    return period / (np.pi * np.sqrt(2))


@pytest.mark.usefixtures("small_search_sample")
def test_length_scales_are_in_the_units_of_the_columns(monkeypatch):
    monkeypatch.setattr("vacua.landscape.table._MAX_COLUMNS", 3)
    X, y = datasets.multi_scale(3000, noise_columns=30)
    units = 10.0 ** (np.arange(31) % 11 - 5)
    result = table_scales((X * units)[:, ::-1], 1e4 * y + 7, [f"c{j}" for j in range(31)])
    signal_index = result.names.index("c30")
    main_scales = [scale for scale in result.scales if scale.gain > 0.05]
    lengths = sorted(scale.column_lengths[signal_index] / units[0] for scale in main_scales)
    assert lengths == pytest.approx([0.00085, 0.025, 0.75], rel=0.3)
    assert all(scale.shares[signal_index] > 0.9 for scale in main_scales)


@pytest.mark.parametrize("row_count", [3000, 8760])
def test_hourly_series_has_a_yearly_and_a_daily_scale(row_count):
    rng = np.random.default_rng(0)
    hour = rng.permutation(8760)[:row_count]
    y = compute_sine(hour, 8760) + 0.6 * compute_sine(hour, 24) + 0.3 * rng.normal(size=row_count)
    yearly, daily = table_scales(hour, y).scales
    assert yearly.lengths[0] == pytest.approx(compute_optimal_length(8760), rel=0.25)
    assert daily.lengths[0] == pytest.approx(compute_optimal_length(24), rel=0.25)
    # The variances are 0.5 (yearly), 0.18 (daily) and 0.09 (noise).
    assert yearly.gain == pytest.approx(0.5 / 0.77, abs=0.05)
    assert 0.4 * 0.18 / 0.77 < daily.gain < 1.1 * 0.18 / 0.77  # sparse hours show only part of it
    assert daily.lam == daily.vacuum.problem.lam < yearly.lam
    assert daily.vacuum.certificate().stationarity < 0.01


@pytest.mark.usefixtures("small_search_sample")
def test_three_scales_in_two_columns_among_noise():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(4000, 4))
    y = (
        compute_sine(X[:, 3], 1)
        + 0.8 * compute_sine(X[:, 1], 0.03)
        + 0.6 * compute_sine(X[:, 3], 0.005)
    )
    scales = table_scales(X, y + 0.3 * rng.normal(size=4000)).scales
    assert [scale.shares.argmax() for scale in scales] == [3, 1, 3]
    lengths = [scale.column_lengths.min() for scale in scales]
    assert lengths == pytest.approx(compute_optimal_length(np.array([1, 0.03, 0.005])), rel=0.25)


@pytest.mark.usefixtures("small_search_sample")
def test_fine_scale_along_an_oblique_direction():
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(5000, 3))
    y = compute_sine(X[:, 0], 1) + 0.7 * compute_sine(X[:, 0] - X[:, 2], 0.06)
    _, fine_scale = table_scales(X, y + 0.3 * rng.normal(size=5000)).scales
    assert np.abs(fine_scale.directions[0] @ [1, 0, -1]) == pytest.approx(np.sqrt(2), rel=0.01)
    expected_length = compute_optimal_length(0.06)
    assert fine_scale.column_lengths[[0, 2]] == pytest.approx(expected_length, rel=0.25)


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.usefixtures("small_search_sample")
def test_single_scale_is_listed_once(noise):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=2000)
    (scale,) = table_scales(x, compute_sine(x, 0.2) + noise * rng.normal(size=2000)).scales
    assert scale.gain == pytest.approx(0.5 / (0.5 + noise**2), abs=0.05)


@pytest.mark.usefixtures("small_search_sample")
def test_gains_of_overlapping_scales_do_not_exceed_the_variance():
    rng = np.random.default_rng(0)
    x = rng.integers(12, size=600)
    z = rng.normal(size=600)
    y = x + rng.normal(size=12)[x] + z
    gains = [scale.gain for scale in table_scales(np.column_stack([x, z]), y).scales]
    assert len(gains) == 2
    assert 0.5 < sum(gains) < 1.1
    assert max(gains) < 1


def test_gain_includes_the_variance_within_duplicate_rows():
    rng = np.random.default_rng(0)
    x = np.repeat(np.linspace(0, 1, 100), 10)
    (scale,) = table_scales(x, compute_sine(x, 0.5) + rng.normal(size=1000)).scales
    assert scale.gain == pytest.approx(0.5 / 1.5, abs=0.06)


@pytest.mark.usefixtures("small_search_sample")
def test_holdout_rows_do_not_leak_into_the_search(monkeypatch):
    holdout_inputs = []
    training_inputs = []
    initialize_validator = HoldoutValidator.__init__

    def record_split(validator, table, train_rows, holdout_rows, group_ids):
        training_inputs.append(table.X[train_rows])
        holdout_inputs.append(table.X[holdout_rows])
        initialize_validator(validator, table, train_rows, holdout_rows, group_ids)

    monkeypatch.setattr(HoldoutValidator, "__init__", record_split)
    x = np.arange(3000.0)
    scales = table_scales(x, compute_sine(x, 3000) + compute_sine(x, 15)).scales
    training_inputs += [scale.vacuum.problem.X for scale in scales]
    assert len(scales) == 2
    assert not np.isin(np.concatenate(holdout_inputs), np.concatenate(training_inputs)).any()


@pytest.mark.parametrize(
    ("column_count", "repeat_count", "jitter"),
    [(1, 3, 0), (1, 2, 1e-3), (2, 4, 0.01), (3, 10, 0.02)],
)
def test_duplicated_noise_does_not_pass_validation(column_count, repeat_count, jitter):
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(150, column_count)), repeat_count, axis=0)
    noise = np.repeat(rng.normal(size=150), repeat_count)
    X += jitter * rng.normal(size=X.shape)
    assert table_scales(X, noise).scales == []
    assert len(table_scales(X, X[:, 0] + 0.3 * noise).scales) == 1


def make_batches(rng):
    """Return 50 batches of 5 rows, whose offsets are unrelated to their settings."""
    X = pd.DataFrame({"setting": rng.random(50).repeat(5), "age": rng.random(250)})
    return X, 2 * X.age + 0.5 * rng.normal(size=50).repeat(5) + 0.05 * rng.normal(size=250)


def test_column_that_identifies_batches_has_no_fine_scale():
    X, y = make_batches(np.random.default_rng(0))
    result = table_scales(X, y, groups=X.setting)
    assert result.names == ["setting", "age"]
    assert [scale.shares.argmax() for scale in result.scales] == [1]
    assert min(scale.column_lengths[0] for scale in table_scales(X, y).scales) > 0.01


def test_groups_never_validate_each_other():
    rng = np.random.default_rng(0)
    groups = np.arange(15).repeat(14)
    x = groups + rng.random(210)
    y = rng.normal(size=15)[groups] + 0.3 * rng.normal(size=210)
    assert table_scales(x, y).scales
    assert not table_scales(x, y, groups=groups).scales


def test_irrelevant_column_changes_no_scale():
    rng = np.random.default_rng(0)
    X = np.tile(rng.random((75, 2)), (2, 1))  # duplicates, which the new column would hide
    y = compute_sine(X[:, 0], 1) + X[:, 1] + 0.1 * rng.normal(size=150)
    (expected,) = table_scales(X, y).scales
    (actual,) = table_scales(np.column_stack([X, rng.random(150)]), y).scales
    assert actual.column_lengths == pytest.approx([*expected.column_lengths, np.inf], rel=0.01)
    assert actual.column_length_ranges[2].tolist() == [np.inf, np.inf]


@pytest.mark.parametrize(
    ("compute_term", "expected_columns"),
    [
        (lambda X: 0.05 * X[:, 1], [0, 1]),
        (lambda X: X[:, 1] * X[:, 2], [0, 1, 2]),
        (lambda X: compute_sine(X[:, 3], 0.05), [0, 3]),
        (lambda X: 3 * X[:, 1] * X[:, 2] * X[:, 3], [0, 1, 2, 3]),
    ],
)
def test_screen_keeps_weak_interacting_and_fine_columns(compute_term, expected_columns):
    X = np.random.default_rng(0).uniform(-1, 1, (500, 4))
    is_relevant = find_relevant_columns(Problem(X, 2 * X[:, 0] + compute_term(X)), seed=0)
    assert np.flatnonzero(is_relevant).tolist() == expected_columns


def test_ranges_match_the_spread_of_lengths_between_samples():
    rng = np.random.default_rng(0)
    scales = []
    for x in rng.random((12, 100)):
        scales += table_scales(x, compute_sine(x, 0.4) + 0.4 * rng.normal(size=100)).scales[:1]
    lengths = np.array([scale.lengths[0] for scale in scales])
    lower, upper = np.array([scale.length_ranges[0] for scale in scales]).T
    assert ((lower < lengths) & (lengths < upper)).all()
    assert np.median(upper - lower) == pytest.approx(4 * lengths.std(), rel=0.5)
    assert scales[0].column_length_ranges == pytest.approx(scales[0].length_ranges)


def test_rows_with_negligible_weight_are_ignored():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=400)
    is_noise = np.arange(400) < 200
    y = np.where(is_noise, rng.normal(size=400), compute_sine(x, 0.5))
    assert table_scales(x, y, weights=is_noise).scales == []
    (scale,) = table_scales(x, y, weights=np.where(is_noise, 1e-4, 1)).scales
    assert scale.gain > 0.95


def test_directions_and_lengths_reconstruct_sigma():
    X, y = datasets.variable_selection(120, 3)
    scale = table_scales(X * [1, 1000, 0.01], np.column_stack([y, -5 * y])).scales[0]
    U = scale.directions / scale.lengths[:, None]
    reconstructed_sigma = U.T @ U
    assert reconstructed_sigma == pytest.approx(scale.vacuum.sigma)
    assert scale.shares[:2].sum() > 0.95
    assert 0.3 < scale.explained < 1


def test_categorical_column_gives_a_vacuum_at_infinity():
    rng = np.random.default_rng(0)
    group = rng.integers(2, size=60)
    (scale,) = table_scales(np.column_stack([np.eye(2)[group], rng.normal(size=60)]), group).scales
    assert scale.vacuum.kind == "infinity"
    assert scale.column_lengths.tolist() == [0, 0, np.inf]


@pytest.mark.parametrize("shape", [(30, 2), (40, 200), (200, 1)])
def test_noise_has_no_scale(shape):
    rng = np.random.default_rng(0)
    assert table_scales(rng.normal(size=shape), rng.normal(size=shape[0])).scales == []


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tailed_noise_has_no_scale(seed):
    rng = np.random.default_rng(seed)
    assert table_scales(rng.normal(size=200), np.exp(2 * rng.normal(size=200))).scales == []


def test_twenty_noiseless_rows_give_a_scale():
    x = np.linspace(0, 1, 20)
    assert len(table_scales(x, x).scales) == 1


def test_degenerate_tables_have_no_scale():
    x = np.arange(20.0)
    assert table_scales(x, np.full(20, 0.1)).scales == []
    assert table_scales(np.ones((20, 3)), x).scales == []
    assert table_scales(x[:12] % 4, x[:12] % 4).scales == []  # four distinct rows


def test_invalid_arguments_are_rejected():
    x = np.arange(20.0)
    with pytest.raises(ValueError, match="at least 10 rows"):
        table_scales(x[:5], x[:5])
    with pytest.raises(ValueError, match="2 names"):
        table_scales(x, x, ["a", "b"])
    with pytest.raises(ValueError, match="at least 9 groups, not 4"):
        table_scales(x, x, groups=x % 4)
    with pytest.raises(ValueError, match=r"groups has shape \(5,\)"):
        table_scales(x, x, groups=x[:5])
    with pytest.raises(ValueError, match="missing value at row 3"):
        table_scales(x, x, groups=np.where(x == 3, np.nan, x))
