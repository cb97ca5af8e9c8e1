"""Measure errors, times and memory on large tables.

    python benchmarks/scale.py PART [--tables DIRECTORY]

flights    error, time and memory against CatBoost
forced     the near-linear solvers against the exact one, on protein and kin40k
friedman   200,000 rows and 2,000,000
peers      Friedman's function against Nystroem with Ridge, and a variational GP
cores      kernel learning alone, on one core and on all, for protein and kin40k
row        the latency of one row's prediction against CatBoost's
dask       agreement of "nystrom" with one machine, and the bytes that an iteration transfers
held       protein and kin40k on Dask, with a model that stores a half or a quarter of the rows

Each timed fit runs in a new process, so that its peak memory is measured separately.
"""

import argparse
import os
import time
import timeit
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from suite import Table, read_tables
from timing import get_peak_bytes, measure_duration, run_in_subprocess

import vacua

FINE_SCALE_TABLES = "protein", "kin40k"


class Measurement(NamedTuple):
    error: float
    wall_seconds: float
    cpu_seconds: float
    peak_gigabytes: float


def make_friedman_table(n, seed=0):
    """Return Friedman's first function on 20 columns, with noise 0.1 on the `n` training rows."""
    rng = np.random.default_rng(seed)
    X = rng.random((n + 20_000, 20))
    f = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + X[:, 3:5] @ [10, 5]
    y = f[:n] + 0.1 * rng.normal(size=n)
    return Table(
        name="friedman", class_count=0, X=X[:n], y=y[:, None], X_test=X[n:], y_test=f[n:, None]
    )


def run_vacua(table, **options):
    """Return the predictions for `table` of a regressor with these `options`."""
    return vacua.KernelLearningRegressor(**options).fit(table.X, table.y).predict(table.X_test)


def run_on_dask(table, sample_row_count, fetch_rows=True):
    """Return vacua's predictions for `table`, fitted on Dask's threaded scheduler.

    The model stores `sample_row_count` rows. With `fetch_rows`, others also fit the local experts.
    """
    from dask import dataframe

    limits = {
        "streaming.MIN_SAMPLE_ROW_COUNT": sample_row_count,
        "streaming.MAX_MODEL_CELL_COUNT": 0,
    }
    if not fetch_rows:
        limits["row_stream.MAX_FETCHED_BYTES"] = 0
    with ExitStack() as stack:
        for name, value in limits.items():
            stack.enter_context(patch(f"vacua.distributed.{name}", value))
        return run_vacua(replace(table, X=dataframe.from_pandas(table.X, npartitions=5)))


def run_catboost(table):
    """Return CatBoost's predictions for `table`, whose rows may be arrays."""
    import peers

    frame_table = replace(table, X=pd.DataFrame(table.X), X_test=pd.DataFrame(table.X_test))
    return peers.run_catboost(frame_table)


def run_nystroem(table, center_count, gamma):
    """Return the predictions for `table` of ridge regression on `center_count` RBF features."""
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline

    features = Nystroem(gamma=gamma, n_components=center_count, random_state=0)
    return make_pipeline(features, Ridge(1e-8)).fit(table.X, table.y).predict(table.X_test)


def run_variational(table, epochs):
    """Return the predictions for `table` of GPyTorch's ARD variational GP with 512 points."""
    import gpytorch
    import torch

    torch.manual_seed(0)
    y_mean = table.y.mean()
    y_std = table.y.std()
    X = torch.tensor(table.X, dtype=torch.float32)
    y = torch.tensor((table.y[:, 0] - y_mean) / y_std, dtype=torch.float32)
    X_test = torch.tensor(table.X_test, dtype=torch.float32)

    class VariationalModel(gpytorch.models.ApproximateGP):
        def __init__(self):
            distribution = gpytorch.variational.CholeskyVariationalDistribution(512)
            super().__init__(gpytorch.variational.VariationalStrategy(self, X[:512], distribution))
            self.prior_mean = gpytorch.means.ConstantMean()
            rbf = gpytorch.kernels.RBFKernel(ard_num_dims=X.shape[1])
            self.kernel = gpytorch.kernels.ScaleKernel(rbf)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.prior_mean(x), self.kernel(x))

    model = VariationalModel()
    elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, len(X))
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(X)).split(1024)]
    optimizer = torch.optim.Adam(elbo.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        loss = -elbo(model(X[batch]), y[batch])
        loss.backward()
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        means = [model.eval()(x).mean for x in X_test.split(1024)]
    return torch.cat(means).numpy() * y_std + y_mean


def load_table(source, directory):
    """Return the table named `source` in `directory`, or Friedman's if `source` is a row count."""
    if isinstance(source, int):
        return make_friedman_table(source)
    return next(read_tables(directory, [source]))


def _measure_method(source, directory, run_method, warm_up_row_count):
    table = load_table(source, directory)
    if warm_up_row_count:
        run_method(make_friedman_table(warm_up_row_count))
    prediction, duration = measure_duration(partial(run_method, table))
    peak_bytes = get_peak_bytes()
    return Measurement(
        error=table.compute_error(prediction),
        wall_seconds=duration.wall_seconds,
        cpu_seconds=duration.cpu_seconds,
        peak_gigabytes=peak_bytes / 1e9,
    )


def benchmark_method(source, directory, run_method=run_vacua, warm_up_row_count=50, **options):
    """Print the error, time and memory of one fit and prediction, and return its seconds.

    Args:
        source: A table's name, or a number of rows of Friedman's function.
        directory: The directory of the named table.
        run_method: Called as `run_method(table, **options)`.
        warm_up_row_count: The size of an untimed fit that loads libraries and compiled code.
        options: The method's keyword arguments.
    """
    measurement = run_in_subprocess(
        _measure_method, source, directory, partial(run_method, **options), warm_up_row_count
    )
    method_name = run_method.__name__.removeprefix("run_")
    print(
        f"{source} {method_name} {options or ''}: error {measurement.error:.4g}, "
        f"{measurement.wall_seconds:.2f} s ({measurement.cpu_seconds:.1f} s of CPU), "
        f"{measurement.peak_gigabytes:.2f} GB",
        flush=True,
    )
    return measurement.wall_seconds


def _measure_learning_seconds(name, directory):
    """Return the minimum over three fits, from the first progress report to the final solve."""
    table = load_table(name, directory)
    report_times = []

    def record_progress(stage, fraction):
        if stage == "solving":
            raise InterruptedError
        report_times.append(time.perf_counter())

    durations = []
    for _ in range(3):
        report_times.clear()
        model = vacua.KernelLearningRegressor(device="cpu")
        with suppress(InterruptedError):
            model.fit(table.X, table.y, progress=record_progress)
        durations.append(time.perf_counter() - report_times[0])
    return min(durations)


def benchmark_cores(directory):
    """Print the speedup of kernel learning from one core to all, on tables in `directory`."""
    core_count = os.process_cpu_count()
    for name in FINE_SCALE_TABLES:
        durations = []
        for thread_count in (1, core_count):
            with patch.dict(os.environ, NUMBA_NUM_THREADS=str(thread_count)):
                durations.append(run_in_subprocess(_measure_learning_seconds, name, directory))
        serial_seconds, parallel_seconds = durations
        print(
            f"{name} learns in {serial_seconds:.2f} s on one core, "
            f"{serial_seconds / parallel_seconds:.1f} times as fast on {core_count}"
        )


def benchmark_flights(directory):
    """Compare vacua with CatBoost on the table `flights` in `directory`."""
    benchmark_method("flights", directory)
    benchmark_method("flights", directory, run_catboost)


def benchmark_solvers(directory):
    """Compare the near-linear solvers with the exact one, on tables in `directory`."""
    for name in FINE_SCALE_TABLES:
        for solver in ("clusters", "nystrom", "cg"):
            benchmark_method(name, directory, solver=solver)


def benchmark_sample_sizes(directory):
    """Measure models that store a half or a quarter of the rows of tables in `directory`."""
    for name in FINE_SCALE_TABLES:
        row_count = len(load_table(name, directory).y)
        for divisor in (2, 4):
            for fetch_rows in (True, False):
                benchmark_method(
                    name,
                    directory,
                    run_on_dask,
                    warm_up_row_count=0,
                    sample_row_count=row_count // divisor,
                    fetch_rows=fetch_rows,
                )


def benchmark_row_scaling():
    """Print how the time grows from 200,000 rows of Friedman's function to 2,000,000."""
    small_seconds = benchmark_method(200_000, None)
    large_seconds = benchmark_method(2_000_000, None)
    print(f"ten times the rows take {large_seconds / small_seconds:.1f} times as long")


def benchmark_peers():
    """Run the peers on 200,000 rows. vacua also runs on fewer, to show its time at their error."""
    for row_count in (2000, 20_000, 200_000):
        benchmark_method(row_count, None)
    for center_count, gamma in ((1000, 0.01), (3000, 0.01), (3000, 0.05)):
        options = {"center_count": center_count, "gamma": gamma}
        benchmark_method(200_000, None, run_nystroem, warm_up_row_count=3000, **options)
    for epochs in (2, 8):
        benchmark_method(200_000, None, run_variational, warm_up_row_count=1024, epochs=epochs)


def measure_latency(model, row):
    """Return the microseconds of `model.predict(row)`, from the fastest of 30 runs of 20 calls."""
    durations = timeit.repeat(partial(model.predict, row), number=20, repeat=30)
    return 1e6 * min(durations) / 20


def benchmark_latency():
    """Compare the latency of a one-row prediction with CatBoost's, with and without text."""
    import catboost

    table = make_friedman_table(10_000)
    numeric_X = pd.DataFrame(table.X).add_prefix("x")
    numeric_y = table.y[:, 0]
    sites = np.random.default_rng(0).choice(list("abcdef"), len(numeric_X))
    cases = {
        "numbers": (numeric_X, numeric_y, []),
        "with text": (numeric_X.assign(site=sites), numeric_y + (sites == "a"), ["site"]),
    }
    for name, (X, y, text_columns) in cases.items():
        model = vacua.KernelLearningRegressor().fit(X, y)
        peer_model = catboost.CatBoostRegressor(
            cat_features=text_columns, verbose=0, allow_writing_files=False
        ).fit(X, y)
        latency = measure_latency(model, X[:1])
        peer_latency = measure_latency(peer_model, X[:1])
        print(f"one row, {name}: vacua {latency:.0f} µs, CatBoost {peer_latency:.0f} µs")


def benchmark_dask(row_count=200_000, worker_count=2, partition_count=8):
    """Compare a fit on a local Dask cluster with one in memory, and print the bytes transferred.

    The bytes are all traffic on the loopback interface, so run this alone, on Linux.
    """
    import psutil
    from dask import array
    from distributed import Client, LocalCluster

    table = make_friedman_table(row_count)
    byte_counts = []

    def record_traffic(stage, fraction):
        if stage == "solving":
            byte_counts.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(worker_count, **options) as cluster, Client(cluster):
        chunks = (row_count // partition_count, -1)
        X = array.from_array(table.X, chunks).persist()
        y = array.from_array(table.y, chunks).persist()
        model = vacua.KernelLearningRegressor(solver="nystrom").fit(X, y)
        with patch("vacua.solvers.nystrom._TOLERANCE", 1e-7):  # for more iterations to measure
            vacua.KernelLearningRegressor(solver="nystrom").fit(X, y, progress=record_traffic)

    dask_prediction = model.predict(table.X_test)
    local_prediction = run_vacua(table, solver="nystrom")
    dask_error = table.compute_error(dask_prediction)
    local_error = table.compute_error(local_prediction)
    max_difference = np.abs(dask_prediction - local_prediction).max() / table.y.std()
    kilobytes = np.diff(byte_counts[1:]) // 1000
    print(f"error on Dask {dask_error:.4g}, on one machine {local_error:.4g}")
    print(f"largest difference {max_difference:.1e} deviations")
    print(f"kB in each iteration, on {partition_count} partitions:", *kilobytes)


REAL_TABLE_PARTS = {
    "flights": benchmark_flights,
    "forced": benchmark_solvers,
    "cores": benchmark_cores,
    "held": benchmark_sample_sizes,
}
SYNTHETIC_PARTS = {
    "friedman": benchmark_row_scaling,
    "peers": benchmark_peers,
    "row": benchmark_latency,
    "dask": benchmark_dask,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=[*REAL_TABLE_PARTS, *SYNTHETIC_PARTS])
    parser.add_argument("--tables", type=Path, help="the directory that suite.py reads")
    options = parser.parse_args()
    if options.part in SYNTHETIC_PARTS:
        SYNTHETIC_PARTS[options.part]()
    elif options.tables:
        REAL_TABLE_PARTS[options.part](options.tables)
    else:
        parser.error(f"{options.part} needs --tables")


if __name__ == "__main__":
    main()
