"""The near-linear solvers, with size limits reduced so that a few thousand rows count as many."""

import numpy as np
import pytest
from dense import compute_rms
from scipy.spatial.distance import cdist

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor, Problem, backends
from vacua.backends import Points
from vacua.kernels import Gaussian, Sobolev, Term
from vacua.solvers import ConjugateGradients, Nystrom, choice, local_experts, nystrom
from vacua.solvers.blocks import RowBlock
from vacua.solvers.normal_equations import solve_with_extra_rows

SIGMA = np.diag([200.0, 200.0, 0.0])


@pytest.fixture(autouse=True)
def reduced_size_limits(monkeypatch):
    monkeypatch.setattr(nystrom, "MAX_CENTERS", 48)
    monkeypatch.setattr(nystrom, "_SUBSAMPLE_ROWS", 500)
    monkeypatch.setattr(local_experts, "ROWS_PER_ANCHOR", 64)
    monkeypatch.setattr(local_experts, "MAX_CLUSTER_SIZE", 300)
    monkeypatch.setattr(choice, "MAX_EXACT_ROWS", 1000)
    monkeypatch.setattr("vacua.ensemble.dataset._MAX_LEARNING_ROWS", 1200)


def evaluate_two_scale_function(X):
    return np.sin(3 * X[:, 0]) + 0.4 * np.sin(25 * X[:, 0]) * np.sin(25 * X[:, 1])


def make_two_scale_data(n, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.random((n, 3))
    return X, evaluate_two_scale_function(X) + 0.05 * rng.normal(size=n)


def compute_test_rmse(model):
    X, _ = make_two_scale_data(500, seed=1)
    return compute_rms(model.predict(X) - evaluate_two_scale_function(X))


@pytest.fixture
def local_experts_model():
    X, y = make_two_scale_data(2500)
    return KernelLearningRegressor(metric=SIGMA).fit(X, y)


@pytest.mark.parametrize("target_count", [1, 3])
def test_nystrom_solves_the_normal_equations_with_and_without_holdout(monkeypatch, target_count):
    monkeypatch.setattr(nystrom, "_TOLERANCE", 1e-14)
    rng = np.random.default_rng(0)
    n = 1500
    train_count = 1300
    Z = rng.normal(size=(n, 2))
    y = rng.normal(size=(n, target_count))
    ridge = rng.uniform(0.01, 1, n)
    solver = Nystrom(Points([Term(Sobolev(0.5))], [Z]), ridge, holdout_count=n - train_count)
    expansion, holdout_predictions = solver.fit(y)
    K = np.exp(-cdist(Z, Z[expansion.center_indices]))

    def predict_from_leading_rows(row_count):
        weighted = K[:row_count].T / ridge[:row_count]
        normal_matrix = weighted @ K[:row_count] + K[expansion.center_indices]
        return K @ np.linalg.solve(normal_matrix, weighted @ y[:row_count])

    np.testing.assert_allclose(K @ expansion.alpha, predict_from_leading_rows(n), atol=1e-6)
    expected = predict_from_leading_rows(train_count)[train_count:]
    np.testing.assert_allclose(holdout_predictions, expected, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_cluster_fits_extra_rows_with_and_without_holdout_and_its_duplicates(device):
    if device != "cpu":
        pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    n = 200
    cluster_size = 40
    train_count = 30
    Z = rng.normal(size=(n, 2))
    y = rng.normal(size=(n, 4))
    ridge = rng.uniform(0.01, 1, n)
    Z[-1] = Z[train_count]  # the last extra row duplicates a holdout row
    points = Points([Term(Sobolev(0.5))], [Z])
    block = RowBlock(points, y, ridge, centers=points)
    with backends.use_device(device):
        alpha = solve_with_extra_rows(block[:cluster_size], train_count, block[cluster_size:])
    K = np.exp(-cdist(Z, Z))

    def solve_dense(rows, m):
        weighted = K[:m, rows] / ridge[rows]
        return np.linalg.solve(weighted @ K[rows, :m] + K[:m, :m], weighted @ y[rows])

    expected = solve_dense(np.arange(n), cluster_size)[:, :2]
    np.testing.assert_allclose(alpha[:, :2], expected, atol=1e-6)
    train_rows = np.r_[:train_count, cluster_size : n - 1]
    expected = np.zeros((cluster_size, 2))
    expected[:train_count] = solve_dense(train_rows, train_count)[:, 2:]
    np.testing.assert_allclose(alpha[:, 2:], expected, atol=1e-6)


def test_local_experts_fitted_values_match_predictions(monkeypatch):
    # Some rows then query a cluster from which they were truncated.
    monkeypatch.setattr(local_experts, "MAX_CLUSTER_SIZE", 120)
    X, y = make_two_scale_data(2500)
    (member,) = KernelLearningRegressor(metric=SIGMA).fit(X, y).ensemble_.members
    posterior = member.posterior
    assert posterior.expansion.local
    expected = posterior.predict_mean(posterior.rows.X)
    np.testing.assert_allclose(posterior.expansion.fitted_values, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("profile", "has_local_experts", "expected_count"),
    [(Sobolev(0.5), True, 1024), (Sobolev(0.5), False, 1300), (Gaussian(0.3), True, 1300)],
)
def test_center_count_is_reduced_only_for_a_rough_kernel_with_local_experts(
    monkeypatch, profile, has_local_experts, expected_count
):
    monkeypatch.setattr(nystrom, "MAX_CENTERS", 1300)
    points = Points([Term(profile)], [np.random.default_rng(0).normal(size=(1400, 4))])
    centers = nystrom.choose_centers(points, np.full(1400, 1e-4), 1400, has_local_experts)
    assert len(centers) == expected_count


def test_local_experts_are_chosen_for_many_rows_and_fit_the_fine_scale(local_experts_model):
    X, y = make_two_scale_data(2500)
    exact_model = KernelLearningRegressor(metric=SIGMA, solver="cholesky").fit(X, y)
    nystrom_model = KernelLearningRegressor(metric=SIGMA, solver="nystrom").fit(X, y)
    assert local_experts_model.solver_ == "clusters"
    assert nystrom_model.solver_ == "nystrom"
    rmse = compute_test_rmse(local_experts_model)
    assert rmse < 1.3 * compute_test_rmse(exact_model)
    assert rmse < compute_test_rmse(nystrom_model) / 3


def test_local_experts_model_supports_the_full_estimator_api(local_experts_model, tmp_path):
    model = local_experts_model
    X, y = make_two_scale_data(1500, seed=2)
    predictions = model.predict(X)
    lower, upper = model.predict_interval(X, 0.9).T
    assert 0.86 < np.mean((lower < y) & (y < upper)) < 0.94
    assert model.get_support().tolist() == [True, True, False]
    assert model.is_far([[0.5, 0.5, 0.5], [9, 9, 0.5]]).tolist() == [False, True]
    np.testing.assert_allclose(model.predict(X[7:8]), predictions[7:8], atol=1e-9)

    step = np.array([1e-6, 0, 0])
    derivatives = (model.predict(X[:20] + step) - model.predict(X[:20] - step)) / 2e-6
    np.testing.assert_allclose(model.predict_gradient(X[:20])[:, 0], derivatives, atol=1e-4)

    vacua.save(model, tmp_path / "model")
    np.testing.assert_array_equal(vacua.load(tmp_path / "model").predict(X), predictions)


def test_no_clusters_are_fitted_when_the_centers_suffice():
    X, _ = make_two_scale_data(3000)
    y = X[:, 0] ** 2 + 0.05 * np.random.default_rng(0).normal(size=len(X))
    model = KernelLearningRegressor(metric=np.eye(3)).fit(X, y)
    (member,) = model.ensemble_.members
    assert model.solver_ == "clusters"
    assert member.posterior.expansion.local is None


def test_nystrom_is_invariant_to_the_kernel_variance():
    X, y = make_two_scale_data(2000)

    def predict_holdout(variance):
        points = Points([Term(Sobolev(2.5), variance)], [X])
        solver = Nystrom(points, np.full(2000, variance / 100), holdout_count=200)
        _, holdout_predictions = solver.fit(y[:, None])
        return holdout_predictions

    np.testing.assert_allclose(predict_holdout(1e-6), predict_holdout(1e8), atol=1e-6)


def test_lam_refers_to_all_rows():
    X, y = make_two_scale_data(2000)
    model = KernelLearningRegressor(Sobolev(2.5), np.eye(3), lam=1e-2).fit(X, y)
    minimizer = Problem(X, y - y.mean(), Sobolev(2.5), lam=1e-2).minimizer(1.0)
    assert model.lam_ == pytest.approx(1e-2)
    np.testing.assert_allclose(model.predict(X[:50]), minimizer(X[:50]) + y.mean(), atol=5e-3)


def test_local_experts_support_classification_with_groups():
    X, y = make_two_scale_data(2000)
    labels = np.digitize(y, [0.5, 0.9])
    model = KernelLearningClassifier(metric=SIGMA)
    model.fit(X[:1600], labels[:1600], groups=np.arange(1600) // 4)
    assert model.solver_ == "clusters"
    assert model.score(X[1600:], labels[1600:]) > 0.75


@pytest.mark.parametrize("n", [1, 2, 7])
def test_local_experts_can_be_requested_for_few_rows(n):
    X, y = make_two_scale_data(n)

    def predict_with_solver(solver):
        model = KernelLearningRegressor(Gaussian(), np.eye(3), lam=0.01, solver=solver)
        return model.fit(X, y).predict(X)

    expected = predict_with_solver("cholesky")
    np.testing.assert_allclose(predict_with_solver("clusters"), expected, atol=1e-3)
    predictions = KernelLearningRegressor(solver="clusters").fit(X, y).predict(X)
    assert predictions.mean() == pytest.approx(y.mean(), abs=0.1 * np.ptp(y) + 1e-12)


def test_memory_error_is_raised_before_training_starts(monkeypatch):
    monkeypatch.setattr(backends.threads, "get_free_memory", lambda: 10**7)
    X = np.zeros((100_000, 20))
    y = np.zeros(100_000)
    progress_events = []
    with pytest.raises(MemoryError, match=r"100,000 rows.*needs about 0.1 GB.*Parquet"):
        KernelLearningRegressor().fit(X, y, progress=lambda *event: progress_events.append(event))
    assert not progress_events


def test_smooth_kernel_uses_few_centers_without_loss_of_accuracy(monkeypatch):
    monkeypatch.setattr(nystrom, "MAX_CENTERS", 700)
    rng = np.random.default_rng(0)
    n = 1500
    Z = rng.random((n, 2))
    y = np.sin(3 * Z[:, :1]) + 0.03 * rng.normal(size=(n, 1))
    ridge = np.full(n, 1e-3)
    assert len(nystrom.choose_centers(Points([Term(Sobolev(0.5))], [Z]), ridge, n)) == 700

    expansion, _ = Nystrom(Points([Term(Gaussian())], [Z]), ridge, holdout_count=100).fit(y)
    K = np.exp(-cdist(Z, Z, "sqeuclidean"))
    expected = K @ np.linalg.solve(K + np.diag(ridge), y)
    assert len(expansion.center_indices) == 128
    assert compute_rms(K[:, expansion.center_indices] @ expansion.alpha - expected) < 1e-3


@pytest.mark.parametrize(
    ("profile", "expected_solver"), [(Gaussian(), "clusters"), (Sobolev(0.5), "cg")]
)
def test_kernel_without_fine_scale_is_approximated_from_fewer_rows(
    monkeypatch, profile, expected_solver
):
    monkeypatch.setattr(nystrom, "MAX_CENTERS", 512)
    monkeypatch.setattr(choice, "MAX_CHOLESKY_ROWS", 300)
    monkeypatch.setattr(choice, "MIN_NYSTROM_ROWS", 500)
    model = KernelLearningRegressor(profile, np.eye(3) * 4, lam=1e-5)
    X, y = make_two_scale_data(900)
    assert model.fit(X, y).solver_ == expected_solver
    X, y = make_two_scale_data(450)
    assert model.fit(X, y).solver_ == "cg"


@pytest.mark.parametrize(("noise_std", "expected_dtype"), [(0, np.float64), (0.3, np.float32)])
def test_conjugate_gradients_start_in_a_sufficient_dtype(monkeypatch, noise_std, expected_dtype):
    monkeypatch.setattr(nystrom, "MAX_CENTERS", 1024)
    attempted_dtypes = set()
    original_precompute = ConjugateGradients._precompute_factors

    def precompute_and_record_dtype(solver):
        attempted_dtypes.add(solver.points.dtype)
        original_precompute(solver)

    monkeypatch.setattr(ConjugateGradients, "_precompute_factors", precompute_and_record_dtype)
    rng = np.random.default_rng(0)
    X = rng.random((2500, 2))
    y = np.sin(3 * X[:, 0]) * X[:, 1] + noise_std * rng.normal(size=len(X))
    # A fixed smooth kernel, so that the learned noise variance alone decides the dtype.
    KernelLearningRegressor(metric=10 * np.eye(2), solver="cg").fit(X, y)
    assert attempted_dtypes == {np.dtype(expected_dtype)}
