"""The CPU backend's operations, against dense float64 formulas."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from vacua import backends
from vacua.backends import Points
from vacua.backends.cpu import linalg, pair_loops
from vacua.backends.packing import from_tiles
from vacua.kernels import Component, Gaussian, RationalQuadratic, Sobolev, Term, Warp

TERMS = [Term(Sobolev(2.5), 2.0), Term(Gaussian(), 0.5, 1), Term(RationalQuadratic(), 0.3)]
in_both_dtypes = pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-4), ("f8", 1e-11)])


def make_features(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(row_count, feature_count)) for feature_count in (5, 3, 1)]


def compute_dense_gram(a_features, b_features):
    metric_by_power = {1: "cityblock", 2: "sqeuclidean"}
    return sum(
        term.weight * term.profile(cdist(a, b, metric_by_power[term.power]))
        for term, a, b in zip(TERMS, a_features, b_features, strict=True)
    )


@in_both_dtypes
@pytest.mark.parametrize(("n", "m", "k"), [(1, 1, 1), (70, 256, 1), (300, 531, 3)])
def test_gram_product_and_distances_match_dense_formulas(n, m, k, dtype, tolerance):
    a_features = make_features(n)
    b_features = make_features(m, seed=1)
    a = Points(TERMS, a_features, dtype)
    b = Points(TERMS, b_features, dtype)
    K = compute_dense_gram(a_features, b_features)
    vectors = np.random.default_rng(2).normal(size=(m, k))
    np.testing.assert_allclose(backends.compute_gram(a, b), K, atol=tolerance / 10)
    np.testing.assert_allclose(backends.multiply_gram(a, b, vectors), K @ vectors, atol=tolerance)
    distances = cdist(a_features[0], b_features[0], "sqeuclidean")
    np.testing.assert_allclose(backends.compute_distances(a, b), distances, atol=tolerance)


@pytest.fixture(scope="module")
def large_gram():
    features = make_features(1100)
    return compute_dense_gram(features, features)


@in_both_dtypes
@pytest.mark.parametrize("cache_bytes", [0, 1e6, 1e9])
@pytest.mark.parametrize("k", [1, 2])
def test_gram_operator_matches_dense_product_with_any_cache(
    large_gram, cache_bytes, k, dtype, tolerance
):
    features = make_features(1100)
    operator = backends.GramOperator(Points(TERMS, features, dtype), cache_bytes)
    if k == 2:  # the search fills the cache, instead of the first product
        operator.find_preceding_neighbors(3)
    for seed in range(2):
        vectors = np.random.default_rng(seed).normal(size=(1100, k))
        np.testing.assert_allclose(operator @ vectors, large_gram @ vectors, atol=tolerance)


@pytest.mark.parametrize("cache_bytes", [5e5, 1e9])
@pytest.mark.parametrize("searches_first", [False, True])
def test_quantized_operator_is_one_symmetric_matrix_within_its_error(cache_bytes, searches_first):
    features = [z / 3 for z in make_features(700)]
    points = Points(TERMS[:2], features[:2], "f4")
    operator = backends.GramOperator(points, cache_bytes, quantized=True)
    if searches_first:
        expected_neighbors = backends.GramOperator(points).find_preceding_neighbors(3)
        assert operator.find_preceding_neighbors(3).tolist() == expected_neighbors.tolist()
    matrix = operator @ np.eye(700)
    assert (matrix == operator @ np.eye(700)).all()
    assert (matrix == backends.GramOperator(points, 0, quantized=True) @ np.eye(700)).all()
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-6)
    error = np.linalg.norm(matrix - backends.compute_gram(points), 2)
    assert 0.5 < error / backends.estimate_quantization_error(points) < 1.1
    assert backends.estimate_quantization_error(Points(TERMS, features, "f4")) == np.inf


def test_feature_gradients_match_finite_differences():
    a_features = make_features(20)
    b_features = make_features(290, seed=1)
    directions = make_features(20, seed=3)
    W = np.random.default_rng(2).normal(size=(20, 290))
    gradients = backends.compute_feature_gradients(
        Points(TERMS, a_features), Points(TERMS, b_features), W.__getitem__
    )

    def compute_perturbed_gram(term_index, step):
        features = list(a_features)
        features[term_index] = features[term_index] + step
        return compute_dense_gram(features, b_features)

    for term_index, term in enumerate(TERMS):
        step = 1e-7 * directions[term_index]
        change = compute_perturbed_gram(term_index, step) - compute_perturbed_gram(
            term_index, -step
        )
        actual = term.power * (gradients[term_index] * step).sum()
        assert actual == pytest.approx((W * change).sum() / 2, rel=1e-5)


@pytest.mark.parametrize("power", [1, 2])
def test_category_codes_are_equivalent_to_one_hot_columns(power):
    rng = np.random.default_rng(0)
    X = np.column_stack(
        [rng.integers(7, size=300), rng.normal(size=300), rng.integers(3, size=300)]
    )
    scales = np.array([0.8, 0.5, 1.3])
    term = Term(Gaussian(), 2.0, power)
    component = Component(term, scales, np.zeros((0, 3)), coded=np.array([0, 2]))
    one_hot = [(X[:, [j]] == np.arange(7)) * scales[j] / 2 ** (1 / power) for j in (0, 2)]
    expected = backends.compute_gram(Points([term], [np.hstack([*one_hot, X[:, [1]] / 2])]))
    actual = backends.compute_gram(Points.from_components([component], X))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_fine_scales_far_from_the_origin_do_not_cancel():
    z = 1e4 + np.arange(5.0)[:, None] / 4
    K = backends.compute_gram(Points([Term(Sobolev(0.5))], [z], "f4"))
    np.testing.assert_allclose(K, np.exp(-abs(z - z.T)), rtol=1e-6)


def test_preceding_neighbors_and_regression_match_dense_formulas():
    features = make_features(400)
    points = Points(TERMS, features)
    K = compute_dense_gram(features, features)
    neighbors = backends.GramOperator(points).find_preceding_neighbors(6)
    factors = np.full((400, 1), 0.1)
    noise = np.linspace(0.1, 1, 400)
    noisy_points = points, factors, noise
    weights, variances = backends.regress_on_neighbors(noisy_points, noisy_points, neighbors)
    A = K - factors @ factors.T + np.diag(noise)
    for i in (0, 3, 256, 399):
        is_present = neighbors[i] >= 0
        j = neighbors[i][is_present]
        assert set(j) == set(np.argsort(-K[i, :i])[:6])
        expected = np.linalg.solve(A[np.ix_(j, j)], A[j, i])
        np.testing.assert_allclose(weights[i][is_present], expected, atol=1e-10)
        assert variances[i] == pytest.approx(A[i, i] - expected @ A[j, i])


def compute_symmetric_gradients(points, W):
    """Return the feature gradients and the term sums."""
    term_count = len(points.terms)
    gradient_tiles = np.zeros(points.tiles.shape, points.dtype)
    term_sums = np.zeros(term_count)
    for term_index in range(term_count):
        pair_loops.add_symmetric_feature_gradients(
            points.rows,
            points.tiles,
            points.get_packed_kernel(0),
            points.get_packed_kernel(1),
            W,
            term_index,
            gradient_tiles,
            term_sums,
        )
    return from_tiles(gradient_tiles, len(points)), term_sums


@in_both_dtypes
@pytest.mark.parametrize("n", [1, 45, 290])
def test_symmetric_gradients_visit_each_pair_once(n, dtype, tolerance):
    features = make_features(n)
    points = Points(TERMS, features, dtype)
    W = np.random.default_rng(2).normal(size=(n, n))
    W = (W + W.T).astype(dtype)
    with_wrong_lower_triangle = np.triu(W) + np.tril(W + 9, -1)
    gradients, term_sums = compute_symmetric_gradients(points, with_wrong_lower_triangle)
    for term, z, columns, term_sum in zip(
        TERMS, features, points.term_slices, term_sums, strict=True
    ):
        differences = z[:, None] - z
        r = (abs(differences) ** term.power).sum(axis=2)
        directions = differences if term.power == 2 else np.sign(differences)
        expected = np.einsum("ij,ijk->ik", W * term.weight * term.profile(r, 1), directions)
        np.testing.assert_allclose(gradients[:, columns], expected, atol=tolerance)
        expected_sum = (W * term.weight * term.profile(r)).sum()
        assert term_sum == pytest.approx(expected_sum, abs=tolerance * 10)


def test_profile_and_derivative_may_have_different_forms():
    z = make_features(40)[0]
    profile = Sobolev(4.5)
    points = Points([Term(profile)], [z])
    gradients, (term_sum,) = compute_symmetric_gradients(points, np.ones((40, 40)))
    r = cdist(z, z, "sqeuclidean")
    expected = np.einsum("ij,ijk->ik", profile(r, 1), z[:, None] - z)
    np.testing.assert_allclose(gradients[:, :5], expected)
    assert term_sum == pytest.approx(profile(r).sum())


@in_both_dtypes
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    ("min_blocked_rows", "max_cached_bytes"),
    [(0, 0), (0, 1e5), (1000, 1e10)],
    ids=["LAPACK", "strips", "unblocked"],
)
@pytest.mark.parametrize("n", [1, 7, 32, 165])
def test_factors_solves_and_inverses_match_numpy(
    n, min_blocked_rows, max_cached_bytes, order, dtype, tolerance, monkeypatch
):
    # Lower thresholds send small matrices through the code for large ones.
    monkeypatch.setattr(linalg, "_MIN_BLOCKED_ROWS", min_blocked_rows)
    monkeypatch.setattr(linalg, "_MAX_CACHED_BYTES", max_cached_bytes)
    monkeypatch.setattr(linalg, "_STRIP_ROWS", 32)
    B = np.random.default_rng(0).normal(size=(n, n + 9))
    A = B @ B.T / n + np.eye(n)
    factor = backends.compute_cholesky(np.array(np.tril(A), dtype, order=order))
    np.testing.assert_allclose(factor, np.linalg.cholesky(A), atol=tolerance)
    for rhs in (B[:, :2], B):
        solution = backends.solve_cholesky(factor, rhs)
        np.testing.assert_allclose(solution, np.linalg.solve(A, rhs), atol=tolerance)

    inverse = np.linalg.inv(A)
    lower_inverse = np.tril(backends.invert_cholesky(factor))
    np.testing.assert_allclose(lower_inverse, np.tril(inverse), atol=tolerance)
    diagonal = backends.compute_inverse_diagonal(factor)
    np.testing.assert_allclose(diagonal, inverse.diagonal(), tolerance)
    full_inverse = backends.invert_cholesky(factor, symmetric=True)
    np.testing.assert_allclose(full_inverse, inverse, atol=tolerance)

    A[-1, -1] = -1
    with pytest.raises(np.linalg.LinAlgError, match=f"at row {n}"):
        backends.compute_cholesky(np.array(A, dtype, order=order))


def test_features_extrapolate_the_warp_beyond_its_knots():
    rng = np.random.default_rng(0)
    knots = np.array([[-1, 0, 0.5, 2], [0, 1, np.inf, np.inf]])
    warp = Warp(np.array([2, 0]), knots, np.array([[0, 1, 3, 4.5], [1, 4, 0, 0]]))
    X = 2 * rng.normal(size=(300, 3))
    scales = np.array([0, 2.0, 3])
    U = rng.normal(size=(5, 3))
    last_column = np.interp(X[:, 2], [-101, 0, 0.5, 100.5], [-100, 1, 3, 103])
    warped = np.column_stack([1 + 3 * X[:, 0], X[:, 1], last_column])
    expected = np.hstack([(warped * scales)[:, 1:], warped @ U.T])
    (actual,) = Points.from_components([Component(TERMS[0], scales, U, warp)], X).features
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


def test_compiled_loops_reject_byte_swapped_and_strided_arrays():
    swapped = np.eye(3, order="F", dtype=np.dtype(float).newbyteorder())
    with pytest.raises(TypeError, match="byte order"):
        backends.solve_triangular(swapped, swapped[:1].copy("C"))
    with pytest.raises(TypeError, match="contiguous"):
        backends.solve_triangular(np.eye(3, order="F"), np.ones((1, 6))[:, ::2])
