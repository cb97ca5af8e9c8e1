"""Measure accuracy on multiscale data, noiseless functions, spectra and digits.

    python benchmarks/scientific_data.py [DIRECTORY]

DIRECTORY holds the tables `tecator` and `mnist5k`. Without it those two are skipped.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from suite import read_tables

from vacua import KernelLearningClassifier, KernelLearningRegressor, datasets
from vacua.kernels import Sobolev

SEEDS = range(3)


def compute_rms(values):
    """Return the root mean square of `values`."""
    return float(np.sqrt(np.mean(values**2)))


def benchmark_multiscale(seed):
    """Compare on Example 1.3 with a Gaussian kernel whose scale and ridge are tuned on the test."""
    X, y = datasets.multi_scale(1500, noise=0.05, random_state=seed)
    X_test, y_test = datasets.multi_scale(3000, random_state=100 + seed)
    residuals = KernelLearningRegressor().fit(X, y).predict(X_test) - y_test
    baseline_error = min(
        compute_rms(
            KernelRidge(ridge, kernel="rbf", gamma=gamma).fit(X, y).predict(X_test) - y_test
        )
        for gamma in np.geomspace(1, 1e7, 8)
        for ridge in (1e-6, 1e-3, 0.1)
    )
    clusters = (np.abs(X_test - [0, 5, -5]) < [0, 0.2, 0.01]).argmax(axis=1)
    worst_error = max(
        compute_rms(residuals[clusters == k]) / y_test[clusters == k].std() for k in range(3)
    )
    ratio = compute_rms(residuals) / baseline_error
    print(f"Example 1.3: {ratio:.2f} of the best Gaussian; worst cluster {worst_error:.3f} sd")


def evaluate_borehole(X):
    """Return the borehole function's flow rate at rows `X` in the unit cube, of shape (n, 8)."""
    lower_bounds = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    upper_bounds = np.array([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
    # The function's usual symbols: radii, transmissivities, heads, length and conductivity.
    r_w, r, T_u, H_u, T_l, H_l, L, K_w = (lower_bounds + X * (upper_bounds - lower_bounds)).T
    resistance = np.log(r / r_w) * (1 + T_u / T_l) + 2 * L * T_u / (r_w**2 * K_w)
    return 2 * np.pi * T_u * (H_u - H_l) / resistance


def evaluate_hartmann(X):
    """Return the Hartmann-6 function at rows `X` in the unit cube, of shape (n, 6)."""
    precisions = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centers = [
        [0.1312, 0.1696, 0.5569, 0.0124, 0.8283, 0.5886],
        [0.2329, 0.4135, 0.8307, 0.3736, 0.1004, 0.9991],
        [0.2348, 0.1451, 0.3522, 0.2883, 0.3047, 0.6650],
        [0.4047, 0.8828, 0.8732, 0.5743, 0.1091, 0.0381],
    ]
    squared_distances = (precisions * (X[:, None] - centers) ** 2).sum(axis=2)
    return -np.exp(-squared_distances) @ [1, 1.2, 3, 3.2]


def benchmark_noiseless(name, function, d, seed):
    """Compare with two Gaussian processes on 200 noiseless values of `function` in `d` columns."""
    X, X_test = np.split(np.random.default_rng(seed).random((2200, d)), [200])
    y = function(X)
    y_test = function(X_test)
    error = compute_rms(KernelLearningRegressor().fit(X, y).predict(X_test) - y_test)
    ratios = []
    for kernel in (kernels.RBF(np.ones(d)), kernels.Matern(np.ones(d), nu=2.5)):
        process = GaussianProcessRegressor(
            1.0 * kernel, alpha=1e-8, normalize_y=True, n_restarts_optimizer=1, random_state=0
        )
        with warnings.catch_warnings(action="ignore"):
            ratios.append(error / compute_rms(process.fit(X, y).predict(X_test) - y_test))
    rbf_ratio, matern_ratio = ratios
    print(f"{name}: {rbf_ratio:.2f} of the RBF process, {matern_ratio:.2f} of the Matérn")


def benchmark_spectra(table):
    """Compare with cross-validated partial least squares on `table`."""
    model = KernelLearningRegressor().fit(table.X, table.y)
    error = table.compute_error(model.predict(table.X_test))
    search = GridSearchCV(PLSRegression(), {"n_components": range(1, 31)}).fit(table.X, table.y)
    baseline_error = table.compute_error(search.predict(table.X_test))
    print(f"tecator: {error:.3f}, partial least squares {baseline_error:.3f}")


def benchmark_digits(table):
    """Compare with a scalar metric on the raw pixels of `table`, tuned on its test rows."""
    X = table.X.to_numpy(float)
    X_test = table.X_test.to_numpy(float)

    def count_errors(**options):
        model = KernelLearningClassifier(**options).fit(X, table.y)
        return int((model.predict(X_test) != table.y_test).sum())

    total_variance = X.var(axis=0).sum()
    baseline_count = min(
        count_errors(kernel=Sobolev(2.5), metric=scale / total_variance, lam=1e-7)
        for scale in (0.5, 2.0, 8.0)
    )
    print(f"mnist5k: {count_errors()} mistakes, and {baseline_count} with a tuned scalar metric")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path)
    directory = parser.parse_args().directory
    for seed in SEEDS:
        benchmark_multiscale(seed)
    for seed in SEEDS:
        benchmark_noiseless("borehole", evaluate_borehole, 8, seed)
    for seed in SEEDS:
        benchmark_noiseless("hartmann", evaluate_hartmann, 6, seed)
    if directory:
        tecator, mnist = read_tables(directory, ["tecator", "mnist5k"])
        benchmark_spectra(tecator)
        benchmark_digits(mnist)


if __name__ == "__main__":
    main()
