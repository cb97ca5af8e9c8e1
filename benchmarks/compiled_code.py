"""Compare the compiled linear algebra with SciPy's LAPACK and BLAS, on whole default fits.

    NUMBA_NUM_THREADS=1 python benchmarks/compiled_code.py [--repeats 3] [--shapes 250x8 ...]

The LAPACK variant is patched into the training step and the solvers, in place of the compiled
Cholesky factorization, inverse and matrix products. The variants take turns on generated tables,
and the fastest fit of each counts. The compiled code must save 15% to be worth its maintenance.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np

from vacua import KernelLearningRegressor
from vacua.backends.arrays import require_positive_definite
from vacua.backends.cpu import linalg, pair_loops, step_workspace
from vacua.backends.cpu.lapack import call_routine
from vacua.backends.objectives import BatchStep, SolvedBatch
from vacua.backends.threads import get_thread_count

DEFAULT_SHAPES = ["80x5", "250x8", "1000x8", "1000x60", "3000x10", "10000x10", "30000x10"]


class LapackWorkspace:
    """`StepWorkspace` with LAPACK and BLAS, which are called through ctypes to release the GIL.

    Only triangles are computed, in preallocated arrays and in the dtype of the points. LAPACK sees
    the upper triangle of a C-ordered matrix as its lower one.
    """

    def __init__(self, step: BatchStep) -> None:
        points = step.points
        n = len(points)
        self.A, self.inverse, self.W = np.zeros((3, n, n), points.dtype)
        self.diagonal = self.A.reshape(-1)[:: n + 1]
        self.info = np.zeros(1, np.int64)
        self.zero, self.one, self.minus_one = np.array([[0], [1], [-1]], points.dtype)
        self.solve_graph = step.input_graph + pair_loops.fill_gram.bind_call(
            points.rows, points.tiles, n, points.get_packed_kernel(), 0, self.A
        )
        feature_graph = step_workspace.bind_feature_gradients(step, self.W)
        self.gradient_graph = feature_graph + step.output_graph

    def evaluate_loss(self, step: BatchStep) -> None:
        """Factorize A, evaluate the loss, and compute the upper triangle of W."""
        A = self.A
        W = self.W
        target_count, n = step.y.shape
        objective = step.objective
        self.diagonal += step.ridge
        call_routine("lapack", "potrf", A.dtype, b"L", n, A, n, self.info)
        require_positive_definite(self.info[0])
        alpha = step.y.astype(A.dtype)
        call_routine("lapack", "potrs", A.dtype, b"L", n, target_count, A, n, alpha, n, self.info)
        factor_diagonal = self.diagonal.astype(float)
        if objective.needs_inverse:
            call_routine("lapack", "potri", A.dtype, b"L", n, A, n, self.info)

        batch = SolvedBatch(
            alpha=alpha.astype(float),
            y=step.y,
            residual_weights=step.residual_weights,
            factor_diagonal=factor_diagonal,
            inverse_diagonal=self.diagonal.astype(float),
        )
        results = objective.loss_function(batch, step.pools_targets)
        step.loss[:] = results[0]
        v = results[1].astype(A.dtype)

        if objective.is_leave_one_out:
            inverse = np.add(A, A.T, out=self.inverse)
            inverse.reshape(-1)[:: n + 1] = self.diagonal
            v = v @ inverse
            weighted = np.multiply(inverse, results[2].astype(A.dtype), out=A)
            # BLAS has no triangular product with signed weights. Strips skip most of the rest.
            for start in range(0, n, 64):
                rows = slice(start, start + 64)
                np.matmul(weighted[rows], inverse[:, start:], out=W[rows, start:])
            A[:] = 0  # `fill_gram` leaves the lower triangle as it is
        elif objective.has_log_determinant:
            np.multiply(A, 1 / n, out=W)
        beta = self.one if objective.needs_inverse else self.zero
        arguments = b"L", b"N", n, target_count, self.minus_one, v, n, alpha, n, beta, W, n
        call_routine("blas", "syr2k", A.dtype, *arguments)


@contextmanager
def use_lapack() -> Iterator[None]:
    """Replace the compiled linear algebra by LAPACK, in the training step and in the solvers."""
    with (
        patch.object(step_workspace, "StepWorkspace", LapackWorkspace),
        patch.multiple(
            linalg,
            _factorize_in_strips=lambda R: linalg._call_in_place("potrf", R.T),
            _MIN_BLOCKED_ROWS=0,
            _MAX_CACHED_BYTES=0,
            _MAX_UNPACKED_SIDES=0,
        ),
    ):
        yield


VARIANTS = {"compiled": nullcontext, "LAPACK": use_lapack}


def generate_table(row_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return normal columns, and a noisy nonlinear function of the first three."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count))
    y = np.sin(2 * X[:, 0]) * X[:, 1] + np.abs(X[:, 2]) + rng.normal(size=row_count) / 5
    return X, y


def time_variants(X: np.ndarray, y: np.ndarray, repeats: int) -> dict[str, float]:
    """Return the CPU seconds of each variant's fastest fit. Raise if a variant fits worse."""
    seconds = dict.fromkeys(VARIANTS, np.inf)
    scores = {}
    for _ in range(repeats):
        for name, use_variant in VARIANTS.items():
            with use_variant():
                start_time = time.process_time()
                model = KernelLearningRegressor().fit(X, y)
                seconds[name] = min(seconds[name], time.process_time() - start_time)
            scores[name] = model.score(X[:500], y[:500])
    if np.ptp(list(scores.values())) > 0.05:
        raise AssertionError(f"The variants' R² scores disagree: {scores}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shapes", nargs="+", default=DEFAULT_SHAPES, metavar="ROWSxCOLUMNS")
    options = parser.parse_args()

    time_variants(*generate_table(150, 4), repeats=1)  # compile, and import SciPy
    print(f"CPU seconds for a default fit on {get_thread_count()} threads.\n")
    print("| Table | Compiled | LAPACK | Saving |")
    print("| --- | --- | --- | --- |")
    for shape in options.shapes:
        row_count, column_count = map(int, shape.split("x"))
        seconds = time_variants(*generate_table(row_count, column_count), options.repeats)
        saving = 1 - seconds["compiled"] / seconds["LAPACK"]
        times = " | ".join(f"{value:.2f}" for value in seconds.values())
        print(f"| {shape} | {times} | {saving:.0%} |", flush=True)


if __name__ == "__main__":
    main()
