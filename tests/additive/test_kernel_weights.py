"""Multiple kernel learning on precomputed Gram matrices."""

import numpy as np
import pytest
from dense import compute_rms
from scipy import optimize

from vacua import Problem, learn_kernel_weights
from vacua.additive.multiple_kernels import StoredGrams
from vacua.additive.weight_optimization import (
    WeightedKernelFit,
    compute_loo_error,
    optimize_weights,
)


def make_grams(n=40, test_count=0, target_shape=(), noise_std=0.2):
    """Return six kernels against the n training rows, and y, which depends on two of four columns.

    The first four kernels use one column each, and the last two use all columns.
    """
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + test_count, 4))
    column_distances = (X[:, None] - X[None, :n]).transpose(2, 0, 1) ** 2
    total_distances = column_distances.sum(axis=0)
    grams = np.exp(-np.stack([*column_distances, 0.1 * total_distances, total_distances]))
    noise = noise_std * rng.normal(size=(*target_shape, len(X)))
    y = np.sin(2 * X[:, 0]) + X[:, 1] + noise
    return grams, y.T


def compute_objective(grams, y, lam, eta, weights=None):
    weights = np.ones(len(y)) if weights is None else weights
    A = np.tensordot(eta, grams, 1) + np.diag(lam * weights.sum() / weights)
    return lam / 2 * np.vdot(y, np.linalg.solve(A, y))


@pytest.mark.parametrize("p", [1, 1.01, 1.5, 2, 8])
@pytest.mark.parametrize("target_shape", [(), (3,)])
def test_optimum_matches_slsqp(p, target_shape):
    grams, y = make_grams(target_shape=target_shape)
    weights = np.random.default_rng(1).uniform(0.5, 3, len(y))
    result = learn_kernel_weights(grams, y, lam=0.01, p=p, weights=weights)
    expected = optimize.minimize(
        lambda eta: np.log(compute_objective(grams, y, 0.01, eta, weights)),
        np.full(6, 1 / 6),
        method="SLSQP",
        bounds=[(0, 1)] * 6,
        constraints={"type": "ineq", "fun": lambda eta: 1 - np.sum(np.abs(eta) ** p)},
        tol=1e-13,
    )
    assert result.value == pytest.approx(np.exp(expected.fun), rel=1e-7)
    objective_at_result = compute_objective(grams, y, 0.01, result.eta, weights)
    assert result.value == pytest.approx(objective_at_result, rel=1e-10)
    assert result.eta == pytest.approx(expected.x, abs=1e-3)
    assert np.linalg.norm(result.eta, p) == pytest.approx(1)
    assert 0 <= result.gap <= 1e-8 * result.value
    assert result.alpha.shape == y.shape


@pytest.mark.parametrize("p", [1, 1.5, 3])
def test_duality_gap_bounds_the_suboptimality_at_any_weights(p):
    grams, y = make_grams()
    lam = 0.01
    minimum = learn_kernel_weights(grams, y, lam, p).value
    ridge = np.full(len(y), lam * len(y))
    start = WeightedKernelFit(StoredGrams(grams), y[:, None], ridge, p, eta=np.ones(6))
    for eta in np.random.default_rng(0).dirichlet(np.ones(6), 10):
        fit = start.with_weights(eta)
        assert 0 < lam / 2 * fit.value - minimum <= lam / 2 * fit.gap


def test_single_kernel_matches_problem_value():
    x = np.linspace(0, 3, 20)
    gram = np.exp(-(np.subtract.outer(x, x) ** 2))
    result = learn_kernel_weights([gram], np.sin(x), lam=0.1)
    assert result.value == pytest.approx(Problem(x, np.sin(x), lam=0.1).value(1.0))


def test_simplex_gives_sparse_weights_and_infinity_norm_gives_uniform_weights():
    grams, y = make_grams(n=100)
    sparse_eta = learn_kernel_weights(grams[:4], y, lam=0.1).eta
    assert list(sparse_eta > 0) == [True, True, False, False]
    assert learn_kernel_weights(grams, y, p=np.inf).eta == pytest.approx(np.ones(6))


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize("lam", [10, 1e-3, 1e-7])
def test_converges_with_duplicate_zero_and_badly_scaled_kernels(p, lam):
    grams, y = make_grams()
    columns = np.random.default_rng(2).normal(size=(6, 40)) * np.logspace(-3, 2, 6)[:, None]
    linear_grams = [np.outer(column, column) for column in columns]
    grams = [*grams, grams[0], np.zeros((40, 40)), *linear_grams]
    result = learn_kernel_weights(grams, y, lam, p)
    assert result.gap <= 1e-6 * result.value
    assert result.eta[7] < 1e-3  # the zero kernel


def test_integer_row_weights_equal_repeated_rows():
    grams, y = make_grams()
    counts = np.arange(40) % 3
    rows = np.repeat(np.arange(40), counts)
    weighted = learn_kernel_weights(grams, y, lam=0.01, weights=counts)
    repeated = learn_kernel_weights(grams[:, rows][:, :, rows], y[rows], lam=0.01)
    assert weighted.predict(grams) == pytest.approx(repeated.predict(grams[:, :, rows]), abs=1e-5)


@pytest.mark.parametrize("p", [1, 2])
def test_loo_error_accounts_for_the_dependence_of_eta_on_y(p):
    grams, y = make_grams(n=25)

    def fit_targets(targets):
        ridge = np.full(25, 0.1)
        start = WeightedKernelFit(StoredGrams(grams), targets[:, None], ridge, p, eta=np.ones(6))
        return optimize_weights(start.with_weights(start.eta), tolerance=1e-13)

    jacobian_diagonal = [
        (fit_targets(y + h).alpha - fit_targets(y - h).alpha)[i, 0] / 2e-3
        for i, h in enumerate(1e-3 * np.eye(25))
    ]
    fit = fit_targets(y)
    expected = np.mean((fit.alpha[:, 0] / jacobian_diagonal) ** 2)
    assert compute_loo_error(fit, groups=None) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("noise_std", [0.02, 1.0])
def test_selected_lam_is_close_to_the_best_on_test_rows(noise_std):
    grams, y = make_grams(n=150, test_count=500, noise_std=noise_std)

    def compute_test_rmse(lam):
        result = learn_kernel_weights(grams[:, :150], y[:150], lam, standardize=True)
        return compute_rms(result.predict(grams[:, 150:]) - y[150:])

    assert compute_test_rmse(None) <= 1.1 * min(map(compute_test_rmse, np.logspace(-8, 0, 9)))


def test_standardization_gives_invariance_to_scales_and_offsets():
    grams, y = make_grams(n=80)
    rescaled_grams = grams * np.logspace(-6, 6, 6)[:, None, None]
    result = learn_kernel_weights(grams, y)
    rescaled_result = learn_kernel_weights(rescaled_grams, 1e4 * y + 7)
    assert rescaled_result.eta == pytest.approx(result.eta, abs=1e-4)
    restored_predictions = (rescaled_result.predict(rescaled_grams) - 7) / 1e4
    assert restored_predictions == pytest.approx(result.predict(grams), abs=1e-4)
    standardized_grams = grams * result.scales[:, None, None]
    expected = compute_objective(standardized_grams, y - y.mean(), result.lam, result.eta)
    assert result.value == pytest.approx(expected)


@pytest.mark.parametrize("n", [1, 2, 40])
def test_constant_target_is_predicted_exactly(n):
    grams, _ = make_grams(n=n)
    result = learn_kernel_weights(grams, np.full(n, 3.0))
    assert result.predict(grams) == pytest.approx(np.full(n, 3.0))
    assert result.gap == 0


def test_float32_matrices_fit_a_noiseless_target():
    X = np.random.default_rng(0).normal(size=(80, 3))
    grams = np.array([X @ X.T, (1 + X @ X.T) ** 2], np.float32)
    y = X[:, 0] * X[:, 1]
    assert learn_kernel_weights(grams, y).predict(grams) == pytest.approx(y, abs=1e-2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"p": 0.5}, "p must be"),
        ({"lam": 0}, "lam"),
        ({"grams": []}, "1 to 2,000 kernels"),
        ({"grams": [np.eye(3)] * 2001}, "1 to 2,000 kernels"),
        ({"grams": np.eye(3)}, r"grams\[0\] has shape \(3,\)"),
        ({"grams": [np.eye(3), np.eye(4)]}, r"grams\[1\] has shape"),
        ({"grams": [np.tri(3)]}, "not symmetric"),
        ({"grams": [np.full((3, 3), np.nan)]}, "missing"),
        ({"grams": [2 - np.eye(3)], "lam": 1e-3}, "positive semidefinite"),
        ({"y": np.ones((3, 1, 1))}, "y must have shape"),
        ({"weights": [1, -1, 1]}, "negative"),
    ],
)
def test_invalid_arguments_raise_value_error(overrides, message):
    arguments = {"grams": [np.eye(3)], "y": [1, 2, 4]} | overrides
    with pytest.raises(ValueError, match=message):
        learn_kernel_weights(**arguments)


def test_predict_validates_the_shape_of_grams():
    grams, y = make_grams()
    result = learn_kernel_weights(grams, y, lam=0.1)
    with pytest.raises(ValueError, match=r"\(6, new rows, 40\)"):
        result.predict(grams[:, :, :10])
