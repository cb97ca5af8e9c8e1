"""The hand-written Newton iterations beside scipy.optimize, measured over whole fits.

    python benchmarks/newton_method.py [ridges] [kernels] [calibration] [--seeds N]

`ridges` and `kernels` patch SciPy's methods into the two additive regressors. `calibration` already
uses SciPy, and shows the fraction of a fit that any other optimizer could save at most. Times are
CPU seconds, so set OMP_NUM_THREADS=1 and NUMBA_NUM_THREADS=1.
"""

import argparse
import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
from scipy import linalg, optimize
from sklearn.datasets import load_diabetes, load_iris, make_friedman1
from sklearn.preprocessing import normalize

import vacua
from vacua.additive.ridge_likelihood import RidgeEvaluation, RidgeObjective
from vacua.additive.ridge_optimization import DerivativeBlock, compute_derivatives
from vacua.additive.weight_optimization import TOLERANCE, WeightedKernelFit
from vacua.calibration.optimization import minimize_in_box

TEST_ROWS = 500
RIDGE_OPTIMIZER = "vacua.additive.ridge_optimization.minimize_objective"
WEIGHT_OPTIMIZER = "vacua.additive.multiple_kernels.optimize_weights"


def cache_last_call(function: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    """Let SciPy's separate calls for the value, gradient and Hessian share one evaluation."""
    cached = functools.lru_cache(maxsize=2)(lambda buffer: function(np.frombuffer(buffer)))
    return lambda x: cached(x.tobytes())


def minimize_ridges_with_scipy(
    objective: RidgeObjective, tolerance: float, method: str
) -> RidgeEvaluation:
    """Replace `minimize_objective`, stopping as it does when a step gains `tolerance` / 3."""
    evaluate_point = cache_last_call(functools.partial(RidgeEvaluation, objective))
    start = objective.initial_parameters
    values = [evaluate_point(start).value]

    @cache_last_call
    def compute_blocks(x: np.ndarray) -> list[DerivativeBlock]:
        return compute_derivatives(evaluate_point(x))

    def stop_at_small_decrease(intermediate_result: optimize.OptimizeResult) -> None:
        # A rejected trust-region step has a decrease of zero.
        if 0 < values[-1] - intermediate_result.fun < tolerance / 3:
            raise StopIteration
        values.append(intermediate_result.fun)

    result = optimize.minimize(
        lambda x: evaluate_point(x).value,
        start,
        method=method,
        jac=lambda x: np.concatenate([block.gradient for block in compute_blocks(x)]),
        hess=lambda x: linalg.block_diag(*(block.hessian for block in compute_blocks(x))),
        callback=stop_at_small_decrease,
        options={"maxiter": 100},
    )
    return evaluate_point(result.x)


def optimize_weights_with_scipy(
    fit: WeightedKernelFit, tolerance: float = TOLERANCE, *, method: str
) -> WeightedKernelFit:
    """Replace `optimize_weights` on the simplex, stopping at the same relative duality gap."""
    if fit.gap <= tolerance * fit.value:
        return fit
    evaluate_fit = cache_last_call(fit.with_weights)

    def stop_at_small_gap(intermediate_result: optimize.OptimizeResult) -> None:
        current_fit = evaluate_fit(intermediate_result.x)
        if current_fit.gap <= tolerance * current_fit.value:
            raise StopIteration

    def compute_hessian(eta: np.ndarray) -> np.ndarray:
        return evaluate_fit(eta).compute_hessian() / fit.value

    result = optimize.minimize(
        lambda eta: evaluate_fit(eta).value / fit.value,
        fit.eta,
        method=method,
        jac=lambda eta: -evaluate_fit(eta).s / fit.value,
        hess=compute_hessian if method == "trust-constr" else None,
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(np.ones(len(fit.eta)), 1, 1),
        callback=stop_at_small_gap,
        tol=1e-14,
        options={"maxiter": 100},
    )
    return evaluate_fit(result.x)


def make_ridge_sum(n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return n rows of 15 columns, and a noisy sum of three ridge functions."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 15))
    z = normalize(rng.normal(size=(3, 15))) @ X.T
    f = 1.5 * np.sin(2 * z[0]) + np.abs(z[1]) + np.tanh(2 * z[2])
    return X, f + 0.1 * rng.normal(size=n)


def make_friedman(n: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return n rows of Friedman's first function, of ten columns."""
    return make_friedman1(n, noise=1.0, random_state=seed)


def compare_optimizers(
    estimator: Any,
    make_data: Callable[[int, int], tuple[np.ndarray, np.ndarray]],
    patch_target: str,
    alternatives: dict[str, Callable[..., Any]],
    seed_count: int,
) -> None:
    """Print the mean fit time and test error of `estimator` with each optimizer."""
    X, y = make_data(50, 0)
    estimator.fit(X, y)  # compiles the loops
    for n in (150, 500):
        newton_seconds = None
        for name, optimizer in {"Newton": None, **alternatives}.items():
            durations = []
            errors = []
            for seed in range(seed_count):
                X, y = make_data(n + TEST_ROWS, seed)
                with ExitStack() as stack:
                    if optimizer:
                        stack.enter_context(patch(patch_target, optimizer))
                    start = time.process_time()
                    estimator.fit(X[:n], y[:n])
                    durations.append(time.process_time() - start)
                errors.append(np.sqrt(np.mean((estimator.predict(X[n:]) - y[n:]) ** 2)))
            seconds = np.mean(durations)
            newton_seconds = newton_seconds or seconds
            print(
                f"{type(estimator).__name__}, {n} rows, {name:<12} {seconds:6.2f} s, "
                f"RMSE {np.mean(errors):.3f}, Newton saves {1 - newton_seconds / seconds:.0%}",
                flush=True,
            )


def benchmark_ridges(seed_count: int) -> None:
    alternatives = {
        method: functools.partial(minimize_ridges_with_scipy, method=method)
        for method in ("trust-exact", "Newton-CG")
    }
    estimator = vacua.RidgeFunctionRegressor()
    compare_optimizers(estimator, make_ridge_sum, RIDGE_OPTIMIZER, alternatives, seed_count)


def benchmark_kernels(seed_count: int) -> None:
    alternatives = {
        method: functools.partial(optimize_weights_with_scipy, method=method)
        for method in ("SLSQP", "trust-constr")
    }
    estimator = vacua.MultipleKernelRegressor()
    compare_optimizers(estimator, make_friedman, WEIGHT_OPTIMIZER, alternatives, seed_count)


def benchmark_calibration(seed_count: int) -> None:
    """Print the fraction of small default fits that is spent in the calibration's optimizer."""
    durations = []

    def minimize_with_timer(*arguments: Any) -> np.ndarray:
        start = time.process_time()
        parameters = minimize_in_box(*arguments)
        durations.append(time.process_time() - start)
        return parameters

    X, y = load_diabetes(return_X_y=True)
    cases = {
        "diabetes, 60 rows": (vacua.KernelLearningRegressor, X[:60], y[:60]),
        "diabetes, 442 rows": (vacua.KernelLearningRegressor, X, y),
        "iris, 150 rows": (vacua.KernelLearningClassifier, *load_iris(return_X_y=True)),
    }
    with (
        patch("vacua.calibration.intervals.minimize_in_box", minimize_with_timer),
        patch("vacua.calibration.probabilities.minimize_in_box", minimize_with_timer),
    ):
        for name, (estimator_class, X, y) in cases.items():
            estimator_class().fit(X, y)  # compiles the loops
            durations.clear()
            start = time.process_time()
            for seed in range(seed_count):
                estimator_class(random_state=seed).fit(X, y)
            seconds = time.process_time() - start
            print(
                f"{name}: {seconds / seed_count:.2f} s per fit, "
                f"{sum(durations) / seconds:.1%} in L-BFGS-B",
                flush=True,
            )


BENCHMARKS = {
    "ridges": benchmark_ridges,
    "kernels": benchmark_kernels,
    "calibration": benchmark_calibration,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", choices=list(BENCHMARKS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.benchmarks or BENCHMARKS:
        BENCHMARKS[name](arguments.seeds)


if __name__ == "__main__":
    main()
