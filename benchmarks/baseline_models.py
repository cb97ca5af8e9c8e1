"""Time `vacua fit` with the fixed kernel baseline's own ridge solver, and with scikit-learn's.

    python benchmarks/baseline_models.py [--table PATH TARGET ...] [--repeats 2]

Each run is a new process, so the times are those of the whole command. The two variants alternate,
and each reports its least time. The default tables are synthetic, with 1,000 rows. Linux or macOS.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg
from sklearn.linear_model import RidgeCV
from timing import compute_savings, get_child_cpu_seconds, measure_duration

from vacua import cli
from vacua.report import baselines

VARIANTS = "vacua", "scikit-learn"


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    baseline_error: float


def fit_kernel_ridge_with_scikit_learn(K, gram, y, y_scales, weights):
    """Replace `baselines.fit_kernel_ridge` by `RidgeCV` in its faster mode, on Nyström features."""
    cholesky = linalg.cholesky(gram, lower=True)
    features = linalg.solve_triangular(cholesky, K.T, lower=True).T
    # With `scoring` set, `cv_results_` holds predictions rather than squared errors.
    ridge = RidgeCV(
        baselines.KERNEL_ALPHAS,
        gcv_mode="svd",
        scoring="neg_mean_squared_error",
        store_cv_results=True,
    ).fit(features, y / y_scales, weights)
    alpha_index = baselines.KERNEL_ALPHAS.searchsorted(ridge.alpha_)
    feature_coefficients = ridge.coef_.reshape(y.shape[1], -1).T * y_scales
    return baselines.KernelRidgeFit(
        coefficients=linalg.solve_triangular(cholesky.T, feature_coefficients),
        intercepts=ridge.intercept_ * y_scales,
        loo_predictions=ridge.cv_results_[..., alpha_index].reshape(y.shape) * y_scales,
    )


def run_variant(variant, arguments):
    """Run the command line in this process, with the solver of this variant."""
    if variant == "scikit-learn":
        baselines.fit_kernel_ridge = fit_kernel_ridge_with_scikit_learn
    return cli.main(arguments)


def measure_fit(variant, table_path, target, model_path):
    """Run `vacua fit` in a new process, and return its times and the baseline's error."""
    arguments = ["fit", table_path, "--target", target, "--out", model_path, "--json"]
    command = [sys.executable, __file__, "--variant", variant, *arguments]
    run_command = partial(subprocess.run, command, capture_output=True, check=True)
    completed, duration = measure_duration(run_command, get_child_cpu_seconds)
    scores = json.loads(completed.stdout)["test"]["targets"][0]["scores"]["fixed kernel"]
    return Measurement(
        wall_seconds=duration.wall_seconds,
        cpu_seconds=duration.cpu_seconds,
        baseline_error=scores["rmse"] if "rmse" in scores else scores["brier"],
    )


def compare_variants(table_path, target, model_path, repeat_count):
    """Print both variants' least times on one table, and the fraction that vacua's solver saves."""
    measurements = {variant: [] for variant in VARIANTS}
    for _ in range(repeat_count):
        for variant in VARIANTS:
            measurements[variant].append(measure_fit(variant, table_path, target, model_path))
    best = {variant: Measurement(*np.min(runs, axis=0)) for variant, runs in measurements.items()}

    print(Path(table_path).name)
    for variant, measurement in best.items():
        print(
            f"  {variant}: {measurement.wall_seconds:.2f} s, {measurement.cpu_seconds:.2f} s of "
            f"CPU, baseline error {measurement.baseline_error:.6g}"
        )
    wall_saving, cpu_saving = compute_savings(best["vacua"], best["scikit-learn"])
    print(f"  saved: {wall_saving:.0%} of the time, {cpu_saving:.0%} of the CPU time", flush=True)


def write_synthetic_tables(directory):
    """Write a regression and a classification table, and return each one's path and target."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1000, 8)).round(4)).add_prefix("x")
    y = np.sin(X.x0 + X.x1) + X.x2 * X.x3 + rng.normal(0, 0.1, len(X))
    X.assign(y=y).to_csv(directory / "regression.csv", index=False)
    X.assign(y=np.where(y > 0, "high", "low")).to_csv(directory / "classification.csv", index=False)
    return [(directory / "regression.csv", "y"), (directory / "classification.csv", "y")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--table", nargs=2, action="append", metavar=("PATH", "TARGET"))
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--variant", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.variant:
        variant, *arguments = options.variant
        return run_variant(variant, arguments)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for table_path, target in options.table or write_synthetic_tables(directory):
            compare_variants(table_path, target, directory / "model", options.repeats)
    return 0


if __name__ == "__main__":
    sys.exit(main())
