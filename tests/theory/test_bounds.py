"""Every bound holds on random problems, and both of its sides match dense formulas.

Symbols follow the paper: p holds the probabilities, P = diag(p), M is the Gram matrix, and
Q = E|Y|².
"""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm
from theory.cases import KERNELS, generate_cases, make_product_grid

from vacua import Problem, theory
from vacua.theory import Bound, Decoupling, KernelSum, Operator, Reduction


def assert_bounds_match(bounds, *expected_sides):
    """Assert that one bound or a list of them holds, with the expected (quantity, bound) pairs."""
    if isinstance(bounds, Bound):
        bounds = [bounds]
    assert all(bounds), bounds
    for bound, expected in zip(bounds, expected_sides, strict=True):
        assert_allclose(
            (bound.quantity, bound.bound),
            np.real(expected),
            rtol=1e-6,
            atol=1e-8 + 1e-11 * bound.scale,
            err_msg=bound.result,
        )


def compute_form(left, matrix, right=None):
    """Return Re(left* matrix right), which is a quadratic form if `right` is omitted."""
    return np.vdot(left, matrix @ (left if right is None else right)).real


def compute_mean_square(values, weights):
    return compute_form(values, np.diag(weights))


def compute_max_modulus(values):
    return np.linalg.norm(values.reshape(len(values), -1), axis=1).max()


def solve_dense(problem, M):
    """Return α = (M + λP⁻¹)⁻¹ y."""
    return np.linalg.solve(M + np.diag(problem.lam / problem.weights), problem.y)


def compute_energy(problem, M, coefficients):
    """Return λ‖f‖² + E|f|², for the f with `coefficients` on the problem's rows."""
    mean_square = compute_mean_square(M @ coefficients, problem.weights)
    return problem.lam * compute_form(coefficients, M) + mean_square


def build_averaging_matrix(is_same_group, weights):
    """Return the matrix that replaces each row's value by its group's weighted mean."""
    return np.where(is_same_group, weights, 0) / (is_same_group @ weights)[:, None]


def build_operator_matrix(M, weights):
    """Return T in an orthonormal basis of the span of the kernel functions at the rows."""
    eigenvalues, eigenvectors = np.linalg.eigh(M)
    root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    return root.T * weights @ root


def test_bound_reports_slack_and_failure():
    assert Bound("x", 1, 2).slack == 1
    assert not Bound("x", 1, 2, "≥")
    assert repr(Bound("x", 1 + 1e-6, 1)) == "<x: 1 ≤ 1 FAILS>"
    assert not Bound("x", np.nan, 1)


def test_upper_and_lower_bounds():
    for case in generate_cases(100):
        problem = case.problem
        p = problem.weights
        M = case.compute_gram()
        J = problem.lam / 2 * np.vdot(problem.y, solve_dense(problem, M))
        Q = compute_mean_square(problem.y, p)
        conditional_mean = build_averaging_matrix(np.abs(M - 1) < 1e-14, p) @ problem.y
        variance = compute_mean_square(problem.y - conditional_mean, p)
        assert_bounds_match(theory.upper_bound(problem, case.sigma), (J, Q / 2))
        assert_bounds_match(theory.lower_bound(problem, case.sigma), (J, variance / 2))


def test_lower_bound_groups_rows_merged_along_an_oblique_direction():
    X = np.array([[0.1, 0.2], [0.4, 0.1], [1.0, 1.0]])
    bound = theory.lower_bound(Problem(X, [1, -1, 0]), np.outer([1, 3], [1, 3]))
    assert bound.bound == pytest.approx(1 / 3)


def test_embedding_and_equicontinuity_bounds():
    for case in generate_cases(60):
        d = case.problem.d
        centers = case.rng.normal(size=(4, d))
        X = case.rng.normal(size=(2, d))
        coefficients = case.rng.normal(size=(4, 2)) @ [1, 1j]
        f = KernelSum(case.problem, case.sigma, centers, coefficients)
        values = case.compute_gram(X, centers) @ coefficients
        squared_norm = compute_form(coefficients, case.compute_gram(centers))
        assert_bounds_match(theory.embedding_bound(f, X), (max(abs(values)) ** 2, squared_norm))
        squared_distance = 2 - 2 * case.compute_gram(X)[0, 1]
        assert_bounds_match(
            theory.equicontinuity_bound(f, X[0], X[1]),
            (abs(values[0] - values[1]) ** 2, squared_norm * squared_distance),
        )
        assert_allclose((3 * f - f)(X), 2 * values, atol=1e-12)


def test_integral_equation_and_coercivity():
    for case in generate_cases(60):
        problem = case.problem
        p = problem.weights
        M = case.compute_gram()
        F = problem.minimizer(case.sigma)
        X = case.rng.normal(size=(3, problem.d))
        assert_allclose(theory.integral_residual(problem, case.sigma, F, X), 0, atol=1e-7)

        def evaluate_perturbed(X, F=F):
            return (F(X).T + np.sin(X[:, 0])).T

        values = evaluate_perturbed(problem.X)
        errors = values - M @ solve_dense(problem, M)
        residuals = values - M @ np.diag(p) @ (problem.y - values) / problem.lam
        assert_bounds_match(
            theory.coercivity_bound(problem, case.sigma, evaluate_perturbed),
            (compute_mean_square(errors, p), compute_mean_square(residuals, p)),
        )


def test_continuity_bounds():
    for case in generate_cases(100):
        problem = case.problem
        p = problem.weights
        lam = problem.lam
        M = case.compute_gram()
        other_M = case.compute_gram(sigma=case.other_sigma)
        alpha = solve_dense(problem, M)
        other_alpha = solve_dense(problem, other_M)
        Q = compute_mean_square(problem.y, p)
        D = compute_form(p, (M - other_M) ** 2)
        assert_bounds_match(
            theory.continuity_bounds(problem, case.sigma, case.other_sigma),
            (compute_mean_square(M @ alpha - other_M @ other_alpha, p), Q * D / lam**2),
            (lam / 2 * abs(np.vdot(problem.y, alpha - other_alpha)), Q * D**0.5 / (2 * lam)),
        )


def test_minimizer_is_continuous_in_the_rkhs_norm():
    """Corollary 2.9: f_U is an expansion on the points Ux, with Σ = I."""
    X = np.random.default_rng(0).normal(size=(20, 2))
    problem = Problem(X, X[:, 0] ** 2)
    U = np.array([[1.0, 2.0], [0.5, 1.0]])

    def fit_expansion(U):
        return KernelSum(problem, 1, X @ U.T, problem.minimizer(U=U).alpha)

    distances = [
        (fit_expansion(U + step * np.eye(2)) - fit_expansion(U)).squared_norm ** 0.5
        for step in (1e-2, 1e-3, 1e-4)
    ]
    assert_allclose(np.diff(np.log10(distances)), -1, atol=0.05)


def test_independent_noise_never_lowers_the_objective():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        axes = [(rng.normal(size=size), rng.random(size)) for size in (3, 2, 4)]
        X, p = make_product_grid(*axes)
        y = np.exp(1j * X[:, 0]) * X[:, 1]
        U = rng.normal(size=(rng.integers(1, 4), 3))
        problem = Problem(X, y, KERNELS[seed % 6], 10 ** rng.uniform(-3, 0), p)
        expected = [
            dense.compute_objective(problem.kernel, matrix.T @ matrix, X, y, problem.lam, p)
            for matrix in (U, U * [1, 1, 0])
        ]
        assert_bounds_match(theory.independence_bound(problem, U, [2]), expected)


def test_decay_bounds():
    for case in generate_cases(100):
        problem = case.problem
        p = problem.weights
        lam = problem.lam
        M = case.compute_gram()
        alpha = solve_dense(problem, M)
        Q = compute_mean_square(problem.y, p)
        target_squared_norm = compute_form(np.diag(p) @ problem.y, M)
        assert_bounds_match(
            theory.decay_bounds(problem, case.sigma),
            (compute_energy(problem, M, alpha), target_squared_norm / lam),
            (lam / 2 * np.vdot(problem.y, alpha), Q / 2 - target_squared_norm / (2 * lam)),
            (target_squared_norm, Q * compute_form(p, M**2) ** 0.5),
        )


def test_operator_bounds():
    for case in generate_cases(80):
        problem = case.problem
        y = problem.y
        M = case.compute_gram()
        f = M @ solve_dense(problem, M)
        for mask in (np.ones(problem.n, bool), case.labels == case.labels[0]):
            T = Operator(problem, case.sigma, mask)
            p = np.where(mask, problem.weights, 0)
            P = np.diag(p)
            operator_matrix = build_operator_matrix(M, p)
            kernel_mean_square = compute_form(p, M**2)
            image_squared_norm = compute_form(P @ f, M)
            assert T.hilbert_schmidt_norm() == pytest.approx(np.linalg.norm(operator_matrix))
            assert T.target.squared_norm == pytest.approx(compute_form(P @ y, M), abs=1e-12)
            assert_bounds_match(
                theory.operator_bounds(T),
                (image_squared_norm, compute_max_modulus(f[mask]) ** 2 * compute_form(p, M)),
                (image_squared_norm, compute_mean_square(f, p) * kernel_mean_square**0.5),
                (compute_form(P @ M @ P @ y, M), compute_mean_square(y, p) * kernel_mean_square),
                (np.linalg.norm(operator_matrix, 2) ** 2, kernel_mean_square),
            )


def test_product_and_separation_bounds():
    for case in generate_cases(80):
        problem = case.problem
        M = case.compute_gram()
        f = M @ solve_dense(problem, M)
        mask_i = case.labels == case.labels[0]
        mask_j = case.labels == case.labels[-1]
        p_i = np.where(mask_i, problem.weights, 0)
        p_j = np.where(mask_j, problem.weights, 0)
        Ti = Operator(problem, case.sigma, mask_i)
        Tj = Operator(problem, case.sigma, mask_j)

        image_squared_norm = max(compute_form(np.diag(p_i) @ M @ np.diag(p_j) @ f, M), 0)
        kernel_mean = compute_form(p_i, M, p_j)
        product_matrix = build_operator_matrix(M, p_i) @ build_operator_matrix(M, p_j)
        assert_bounds_match(
            theory.product_bounds(Ti, Tj),
            (image_squared_norm**0.5, compute_max_modulus(f[mask_j]) * kernel_mean),
            (image_squared_norm, compute_mean_square(f, p_j) * compute_form(p_i, M**2, p_j)),
            (np.linalg.norm(product_matrix, 2), kernel_mean),
        )
        max_kernel = M[mask_i][:, mask_j].max()
        assert_bounds_match(
            theory.separation_bound(Ti, Tj), (kernel_mean, max_kernel * p_i.sum() * p_j.sum())
        )


@pytest.mark.parametrize("distance", [0, 3, 1000])
def test_arnoldi_norms_match_dense_norms(distance):
    n = 200
    X = np.random.default_rng(0).normal(size=(n, 2))
    mask = np.arange(n) < 110
    X[mask] += distance
    problem = Problem(X, X[:, 0], KERNELS[0])
    Ti = Operator(problem, 1, mask)
    Tj = Operator(problem, 1, ~mask)
    root = sqrtm(dense.compute_gram(KERNELS[0], np.eye(2), X) + 1e-13 * np.eye(n)).real
    matrix_i = root[:, mask] @ root[mask] / n
    matrix_j = root[:, ~mask] @ root[~mask] / n
    assert Ti.norm() == pytest.approx(np.linalg.norm(matrix_i, 2))
    assert Ti.norm(Tj) == pytest.approx(np.linalg.norm(matrix_i @ matrix_j, 2), rel=1e-6, abs=1e-12)


def test_dispersion_bounds():
    for case in generate_cases(60):
        problem = case.problem
        M = case.compute_gram()
        is_same_atom = (problem.X[:, None] == problem.X).all(axis=2)
        kernel_mean = compute_form(problem.weights, M)
        lower = compute_form(problem.weights, is_same_atom)
        upper = lower + (1 - lower) * M[~is_same_atom].max(initial=0)
        assert_bounds_match(
            theory.dispersion_bounds(problem, case.sigma),
            (kernel_mean, lower),
            (kernel_mean, upper),
        )


def test_decoupling_bounds():
    for case in generate_cases(120):
        problem = case.problem
        p = problem.weights
        lam = problem.lam
        M = case.compute_gram()
        fit = Decoupling(problem, case.sigma, case.labels)
        cluster_weights = np.where(case.labels == fit.names[:, None], p, 0)
        assert_allclose(fit.interactions, cluster_weights @ M**2 @ cluster_weights.T, atol=1e-14)

        cross_gram = np.where(case.labels[:, None] == case.labels, 0, M)
        decoupled_alpha = solve_dense(problem, M - cross_gram)
        error = solve_dense(problem, M) - decoupled_alpha
        Q = compute_mean_square(problem.y, p)
        S = compute_form(p, cross_gram**2)
        Z = -cross_gram @ decoupled_alpha
        deviation = lam * compute_form(error, M) + compute_mean_square(Z - M @ error, p)
        assert_bounds_match(
            fit.bounds(),
            (compute_mean_square(Z, p), Q * S / lam**2),
            (deviation, compute_mean_square(Z, p)),
            (compute_energy(problem, M, error), Q * S / lam**2),
            (lam / 2 * abs(np.vdot(problem.y, error)), Q * S**0.5 / (2 * lam)),
        )


def test_reduction_bounds():
    for case in generate_cases(100):
        assert_reduction_matches_dense(case)


def assert_reduction_matches_dense(case):
    problem = case.problem
    X = problem.X
    n = problem.n
    p = problem.weights
    P = np.diag(p)
    lam = problem.lam
    kept = {0: [], 1: [0], 2: list(range(problem.d))}
    reduction = Reduction(problem, kept, case.labels)
    is_same_group = [
        (case.labels == label) & np.equal(X, row)[:, kept[label]].all(axis=1)
        for label, row in zip(case.labels, X, strict=True)
    ]
    averaging = build_averaging_matrix(is_same_group, p)
    assert_allclose(reduction.reduced.X, averaging @ X, atol=1e-12)
    bounds = reduction.bounds(case.sigma)
    assert all(bounds), bounds

    # A function is a vector of coefficients on the rows of X, followed by those of X̃.
    gram = case.compute_gram(np.vstack([X, reduction.reduced.X]))
    original_rows, reduced_rows = np.hsplit(np.eye(2 * n), 2)
    difference = original_rows - reduced_rows
    delta_rms = compute_form(p, (difference.T @ gram @ difference) ** 2) ** 0.5
    if delta_rms < 1e-7:
        return
    mean_delta_of_squares = compute_form(p, abs(difference.T @ gram**2 @ difference))
    y0 = averaging @ problem.y

    def apply_resolvent(operator_rows, target_rows):
        operator = operator_rows @ P @ operator_rows.T @ gram
        return np.linalg.solve(lam * np.eye(2 * n) + operator, target_rows @ P @ y0)

    def compute_joint_energy(coefficients):
        values = original_rows.T @ gram @ coefficients
        return lam * compute_form(coefficients, gram) + compute_mean_square(values, p)

    f = original_rows @ solve_dense(problem, case.compute_gram())
    f0 = apply_resolvent(original_rows, original_rows)
    f2 = apply_resolvent(original_rows, reduced_rows)
    f_reduced = apply_resolvent(reduced_rows, reduced_rows)
    Q0 = compute_mean_square(y0, p)
    Q1 = compute_mean_square(problem.y - y0, p)
    step_bounds = [Q1 * delta_rms / lam, Q0 * delta_rms / lam, Q0 * mean_delta_of_squares / lam**3]
    assert_bounds_match(
        bounds,
        (np.linalg.norm(build_operator_matrix(gram, difference @ p)) ** 2, mean_delta_of_squares),
        (compute_form(difference @ P @ y0, gram), Q0 * delta_rms),
        (compute_joint_energy(f - f0), step_bounds[0]),
        (compute_joint_energy(f2 - f0), step_bounds[1]),
        (compute_joint_energy(f_reduced - f2), step_bounds[2]),
        (compute_joint_energy(f - f_reduced), np.sqrt(step_bounds).sum() ** 2),
    )
