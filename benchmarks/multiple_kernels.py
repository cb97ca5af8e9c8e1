"""Compare multiple kernel learning with CVXPY and himalaya, and ridge functions with an MLP.

python benchmarks/multiple_kernels.py {optimum,himalaya,ridges} [--seeds N]
"""

import argparse
import itertools
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import normalize, scale
from timing import time_call

from vacua import RidgeFunctionRegressor, learn_kernel_weights

TEST_ROW_COUNT = 2000

# The Gram matrices between all rows and the first n, which train, and the targets of all rows.
type Task = tuple[list[np.ndarray], np.ndarray]


def compute_gaussian_grams(X: np.ndarray, n: int, betas: tuple[float, ...]) -> list[np.ndarray]:
    """Return a Gaussian Gram matrix for each of `betas`, between all of `X` and its first `n`."""
    r = cdist(X, X[:n], "sqeuclidean") / X.shape[1]
    return [np.exp(-beta * r) for beta in betas]


def make_columns_task(n: int, seed: int) -> Task:
    """Return Friedman's first function: a kernel for each of ten columns, and three on all."""
    X, y = make_friedman1(n + TEST_ROW_COUNT, noise=1.0, random_state=seed)
    X = scale(X)
    column_grams = [compute_gaussian_grams(X[:, [j]], n, (0.3,))[0] for j in range(10)]
    return column_grams + compute_gaussian_grams(X, n, (0.1, 0.5, 2)), y


def make_views_task(n: int, seed: int) -> Task:
    """Return linear kernels on six groups of 100 columns, two of which are informative."""
    rng = np.random.default_rng(seed)
    views = rng.normal(size=(6, n + TEST_ROW_COUNT, 100)) / 10
    y = views[0] @ rng.normal(size=100) + 0.5 * views[1] @ rng.normal(size=100)
    return [view @ view[:n].T for view in views], y + 0.5 * rng.normal(size=len(y))


def make_scales_task(n: int, seed: int) -> Task:
    """Return a low-frequency plus a high-frequency wave in the plane, with eight bandwidths."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (n + TEST_ROW_COUNT, 2))
    y = np.sin(X.sum(axis=1)) + 0.4 * np.sin(5 * X[:, 0]) * np.cos(4 * X[:, 1])
    grams = compute_gaussian_grams(X, n, tuple(np.logspace(-1, 2.5, 8)))
    return grams, y + 0.2 * rng.normal(size=len(y))


def make_diabetes_task(n: int, seed: int) -> Task:
    """Return the diabetes table: a kernel for each of ten columns, and two on all."""
    X, y = load_diabetes(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(X))
    X = scale(X[order])
    column_grams = [compute_gaussian_grams(X[:, [j]], n, (0.1,))[0] for j in range(10)]
    return column_grams + compute_gaussian_grams(X, n, (0.1, 1)), y[order]


# Each task's constructor, and its number of training rows in the comparison with himalaya.
TASKS = {
    "columns": (make_columns_task, 500),
    "views": (make_views_task, 500),
    "scales": (make_scales_task, 500),
    "diabetes": (make_diabetes_task, 300),
}


def solve_cone_program(grams: list[np.ndarray], y: np.ndarray, lam: float, p: float) -> float:
    """Return min J from the primal cone program, with K_i = B_i B_iᵀ and F = Σ B_i w_i."""
    import cvxpy

    factors = []
    for gram in grams:
        eigenvalues, eigenvectors = np.linalg.eigh(gram)
        is_positive = eigenvalues > 1e-12
        factors.append(eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive]))
    eta = cvxpy.Variable(len(grams))
    coefficients = [cvxpy.Variable(B.shape[1]) for B in factors]
    prediction = sum(B @ w for B, w in zip(factors, coefficients, strict=True))
    loss = cvxpy.sum_squares(y - prediction) / len(y)
    penalty = sum(cvxpy.quad_over_lin(w, eta[i]) for i, w in enumerate(coefficients))
    problem = cvxpy.Problem(cvxpy.Minimize((loss + lam * penalty) / 2), [cvxpy.norm(eta, p) <= 1])
    return problem.solve("CLARABEL")


def compare_with_convex_solver(seed_count: int) -> None:
    """Print how closely J agrees with Clarabel's on each task, over `seed_count` seeds."""
    n = 60
    for name, (make_task, _) in TASKS.items():
        differences = []
        gaps = []
        durations = []
        for seed in range(seed_count):
            grams, y = make_task(n, seed)
            grams = [gram[:n] for gram in grams]
            y = scale(y[:n])
            for p, lam in itertools.product((1, 1.5, 2, 4), (1e-1, 1e-3)):
                solution, seconds = time_call(learn_kernel_weights, grams, y, lam, p)
                peer_value, peer_seconds = time_call(solve_cone_program, grams, y, lam, p)
                differences.append(solution.value / peer_value - 1)
                gaps.append(solution.gap / solution.value)
                durations.append((seconds, peer_seconds))
        print(
            f"{name}: J / Clarabel's − 1 from {min(differences):.0e} to {max(differences):.0e}; "
            f"gap / J at most {max(gaps):.0e}; mean seconds {np.mean(durations, 0).round(4)}"
        )


ALPHAS = np.logspace(-4, 2, 13)
HIMALAYA_SOLVERS = {
    "random_search, 5": ("random_search", {"n_iter": 5, "alphas": ALPHAS}),
    "random_search, 20": ("random_search", {"n_iter": 20, "alphas": ALPHAS}),
    "hyper_gradient, 10": ("hyper_gradient", {"max_iter": 10, "initial_deltas": "ridgecv"}),
}


def compare_with_himalaya(seed_count: int) -> None:
    """Print errors and times on the same matrices. himalaya gets float32, in which it is faster."""
    from himalaya.kernel_ridge import MultipleKernelRidgeCV

    def run_vacua(training_grams, y, test_grams):
        return learn_kernel_weights(training_grams, y).predict(test_grams)

    def run_himalaya(solver, options, training_grams, y, test_grams):
        options = options | {"progress_bar": False}
        model = MultipleKernelRidgeCV("precomputed", None, solver, options, random_state=0)
        model.fit(np.float32(training_grams), np.float32(y))
        return model.predict(np.float32(test_grams))

    methods = {"vacua": run_vacua}
    for label, (solver, options) in HIMALAYA_SOLVERS.items():
        methods[label] = partial(run_himalaya, solver, options)

    for name, (make_task, n) in TASKS.items():
        results = {label: [] for label in methods}
        for seed in range(seed_count):
            grams, y = make_task(n, seed)
            grams = np.array(grams)
            y = (y - y[:n].mean()) / y[:n].std()
            for label, run_method in methods.items():
                prediction, seconds = time_call(run_method, grams[:, :n], y[:n], grams[:, n:])
                results[label].append((root_mean_squared_error(y[n:], prediction), seconds))
        for label, runs in results.items():
            error, seconds = np.mean(runs, axis=0)
            print(f"{name:9} {label:19} error {error:.4f}  {seconds:6.2f} s", flush=True)


CURVES = {
    "mixed": (lambda z: np.sin(2 * z), np.abs, lambda z: np.tanh(2 * z)),
    "smooth": (lambda z: z**2 / 2, lambda z: np.cos(1.5 * z), lambda z: np.exp(-(z**2))),
    "monotone": (lambda z: np.maximum(z, 0), np.tanh, lambda z: np.exp(z / 2)),
    "waves": (lambda z: np.sin(2 * z), lambda z: np.cos(2 * z), lambda z: np.sin(2.5 * z + 1)),
}


class RidgeTask(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray
    directions: np.ndarray


def make_ridge_task(curves: tuple, seed: int, n: int = 500, d: int = 15) -> RidgeTask:
    """Return the sum of `curves` along random unit directions, with noise 0.1 in training only."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n + TEST_ROW_COUNT, d))
    directions = normalize(rng.normal(size=(len(curves), d)))
    y = sum(curve(X @ u) for curve, u in zip(curves, directions, strict=True))
    noise = 0.1 * rng.normal(size=n)
    return RidgeTask(X=X[:n], y=y[:n] + noise, X_test=X[n:], y_test=y[n:], directions=directions)


def tune_mlp(X: np.ndarray, y: np.ndarray) -> GridSearchCV:
    """Return the best of twelve MLPs for `X` and `y`, by three-fold cross-validation."""
    grid = {
        "hidden_layer_sizes": [(16,), (64,)],
        "activation": ["tanh", "relu"],
        "alpha": [0.03, 0.3, 1.5],
    }
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network = MLPRegressor(solver="lbfgs", max_iter=500, random_state=0)
        return GridSearchCV(network, grid, cv=3).fit(X, y)


def evaluate_ridge_task(task: RidgeTask) -> dict[str, float]:
    """Return the errors and times of both models on `task`, and how well directions are learned."""
    model, seconds = time_call(RidgeFunctionRegressor().fit, task.X, task.y)
    mlp, mlp_seconds = time_call(tune_mlp, task.X, task.y)
    best_cosines = np.abs(task.directions @ model.components_.T).max(axis=1, initial=0)
    return {
        "error": root_mean_squared_error(task.y_test, model.predict(task.X_test)),
        "mlp_error": root_mean_squared_error(task.y_test, mlp.predict(task.X_test)),
        "seconds": seconds,
        "mlp_seconds": mlp_seconds,
        "ridge_count": len(model.components_),
        "worst_angle": np.degrees(np.arccos(best_cosines.min())),
    }


def compare_with_mlp(seed_count: int) -> None:
    """Print the results of ridge functions and a tuned MLP, over `seed_count` seeds."""
    for name, curves in CURVES.items():
        runs = pd.DataFrame(
            [evaluate_ridge_task(make_ridge_task(curves, seed)) for seed in range(seed_count)]
        )
        print(
            f"{name:9} ridges {runs.error.mean():.3f} in {runs.seconds.mean():.1f} s, "
            f"MLP {runs.mlp_error.mean():.3f} in {runs.mlp_seconds.mean():.1f} s; "
            f"of {seed_count} seeds, lower in {(runs.error < runs.mlp_error).sum()}, "
            f"three ridges in {(runs.ridge_count == 3).sum()}; "
            f"worst angle {runs.worst_angle.max():.1f}°",
            flush=True,
        )


def main() -> None:
    parts = {
        "optimum": compare_with_convex_solver,
        "himalaya": compare_with_himalaya,
        "ridges": compare_with_mlp,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    parts[options.part](options.seeds)


if __name__ == "__main__":
    main()
