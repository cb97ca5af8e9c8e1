"""Time the commands, each against a baseline from the same run.

    python benchmarks/command_line.py [start] [demo] [tables] [streaming] [refusals]

`tables` needs CatBoost, and `--table PATH TARGET` adds a table of your own. All need Linux or
macOS, and 200 MB of temporary disk.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

VACUA = [sys.executable, "-m", "vacua"]
CACHE_VARIABLES = "NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "MPLCONFIGDIR"
PANDAS_PREDICT_SCRIPT = """
import sys, time, pandas, vacua
model_path, table_path, output_path = sys.argv[1:]
model = vacua.load(model_path)
start_time = time.perf_counter()
table = pandas.read_csv(table_path)
table.assign(prediction=model.predict(table)).to_csv(output_path, index=False)
print(time.perf_counter() - start_time)
"""
# The scripts that a user of CatBoost would write instead of `vacua fit` and `vacua predict`.
CATBOOST_PREAMBLE = """
import sys, catboost, pandas
table_path, target, task, model_path, output_path = sys.argv[1:]
table = pandas.read_csv(table_path)
X = table.drop(columns=target)
text_columns = X.select_dtypes(exclude="number").columns.tolist()
X[text_columns] = X[text_columns].fillna("")
estimator = catboost.CatBoostClassifier if task == "classification" else catboost.CatBoostRegressor
"""
CATBOOST_FIT_SCRIPT = f"""{CATBOOST_PREAMBLE}
model = estimator(verbose=0, allow_writing_files=False)
model.fit(X, table[target], cat_features=text_columns).save_model(model_path)
"""
CATBOOST_PREDICT_SCRIPT = f"""{CATBOOST_PREAMBLE}
model = estimator().load_model(model_path)
table.assign(prediction=model.predict(X).ravel()).to_csv(output_path, index=False)
"""


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output: str


def measure_command(command, env=None, check=True):
    """Run `command` in the environment `env`. With `check`, assert that it succeeds."""
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env
    ) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    wall_seconds = time.perf_counter() - start_time
    if check:
        assert not status, output
    return Measurement(
        wall_seconds=wall_seconds,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_megabytes=usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10),
        output=output,
    )


def compare_commands(title, command, baseline_command, baseline_name, repeat_count=3):
    """Run `command` and `baseline_command` alternately, and print the minimum times of each."""
    runs = []
    baseline_runs = []
    for _ in range(repeat_count):
        runs.append(measure_command(command))
        baseline_runs.append(measure_command(baseline_command))
    wall_seconds = min(run.wall_seconds for run in runs)
    cpu_seconds = min(run.cpu_seconds for run in runs)
    baseline_wall_seconds = min(run.wall_seconds for run in baseline_runs)
    baseline_cpu_seconds = min(run.cpu_seconds for run in baseline_runs)
    wall_ratio = wall_seconds / baseline_wall_seconds
    cpu_ratio = cpu_seconds / baseline_cpu_seconds
    print(
        f"{title}: {wall_seconds:.2f} s ({cpu_seconds:.2f} s of CPU), "
        f"{baseline_name}: {baseline_wall_seconds:.2f} s ({baseline_cpu_seconds:.2f} s), "
        f"ratio {wall_ratio:.2f} ({cpu_ratio:.2f})",
        flush=True,
    )


def write_synthetic_table(path, row_count, seed):
    """Write a CSV file of `row_count` rows to `path`: 8 numbers, a category and the target y."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 8)).round(4)).add_prefix("x")
    table["site"] = rng.choice(["north", "south", "east", "west"], row_count)
    signal = np.sin(table.x0 + table.x1) + table.x2 * table.x3 + (table.site == "east")
    table["y"] = (signal + rng.normal(0, 0.1, row_count)).round(4)
    pyarrow.csv.write_csv(pa.table(table), path)


def benchmark_startup():
    """Time `vacua --help` against an import of scikit-learn."""
    statement = "import sklearn.ensemble"
    compare_commands("--help", [*VACUA, "--help"], [sys.executable, "-c", statement], statement)


def benchmark_demo(directory):
    """Time `vacua demo`, at first with empty caches of compiled code and fonts in `directory`."""
    statement = "import sklearn.ensemble, pandas"
    baseline_command = [sys.executable, "-c", statement]
    commands = {
        "demo": [*VACUA, "demo"],
        "demo --out": [*VACUA, "demo", "--out", directory / "demo"],
    }
    for index, (title, command) in enumerate(commands.items()):
        empty_caches = {name: str(directory / f"{name}{index}") for name in CACHE_VARIABLES}
        first_run = measure_command(command, os.environ | empty_caches)
        baseline_seconds = min(measure_command(baseline_command).wall_seconds for _ in range(2))
        print(
            f"first {title}: {first_run.wall_seconds:.1f} s ({first_run.cpu_seconds:.1f} s of "
            f"CPU), ratio {first_run.wall_seconds / baseline_seconds:.1f}"
        )
        compare_commands(title, command, baseline_command, statement)


def benchmark_tables(directory, user_tables):
    """Time fit and predict against CatBoost, on a synthetic table and each (path, target) pair."""
    model_path = directory / "model"
    output_path = directory / "out.csv"
    synthetic_path = directory / "made.csv"
    write_synthetic_table(synthetic_path, 2000, seed=0)
    for path, target in [(synthetic_path, "y"), *user_tables]:
        fit_command = [*VACUA, "fit", path, "--target", target, "--out", model_path]
        completed = subprocess.run([*fit_command, "--json"], capture_output=True, check=True)
        fit_result = json.loads(completed.stdout)
        print(f"{Path(path).name}, {fit_result['rows']:,} rows")

        script_arguments = [path, target, fit_result["task"], directory / "catboost", output_path]
        catboost_fit = [sys.executable, "-c", CATBOOST_FIT_SCRIPT, *script_arguments]
        compare_commands("  fit", fit_command, catboost_fit, "CatBoost", repeat_count=1)
        predict_command = [*VACUA, "predict", model_path, path, "--out", output_path]
        catboost_predict = [sys.executable, "-c", CATBOOST_PREDICT_SCRIPT, *script_arguments]
        compare_commands("  predict", predict_command, catboost_predict, "CatBoost")


def benchmark_streaming(directory, training_row_count, row_count):
    """Time `vacua predict` on `row_count` rows against pandas with `model.predict`."""
    training_path = directory / "a.csv"
    input_path = directory / "b.csv"
    model_path = directory / "model"
    output_path = directory / "out.csv"
    # A child's peak memory includes its parent's size, so other processes write the tables.
    for arguments in ((training_path, training_row_count, 0), (input_path, row_count, 1)):
        writer = multiprocessing.Process(target=write_synthetic_table, args=arguments)
        writer.start()
        writer.join()
    fit_options = ["--target", "y", "--holdout", "0", "--out", model_path]
    fit_command = [*VACUA, "fit", training_path, *fit_options]
    subprocess.run(fit_command, check=True, stdout=subprocess.DEVNULL)

    run = measure_command([*VACUA, "predict", model_path, input_path, "--out", output_path])
    baseline = measure_command(
        [sys.executable, "-c", PANDAS_PREDICT_SCRIPT, model_path, input_path, output_path]
    )
    baseline_seconds = float(baseline.output.split()[-1])
    print(f"{row_count:,} rows through a model of {training_row_count:,} rows")
    print(
        f"  vacua predict, start included: {run.wall_seconds:.1f} s, "
        f"{run.cpu_seconds:.1f} s of CPU, {run.peak_megabytes:.0f} MB"
    )
    print(
        f"  pandas and predict: {baseline_seconds:.1f} s, "
        f"{baseline.cpu_seconds:.1f} s of CPU, {baseline.peak_megabytes:.0f} MB"
    )
    print(f"  time ratio {run.wall_seconds / baseline_seconds:.2f}")


def benchmark_rejections(directory):
    """Time how long `vacua fit` takes to reject a file in `directory` that exceeds each limit."""
    from vacua.io import limits

    wide_header = b"y" + b"".join(b",x%d" % j for j in range(99)) + b"\n"
    wide_row = b"1," * 99 + b"1\n"
    long_row = b"a" * 9997 + b",1\n"
    # For each limit: a header, a block of rows, and the number of copies of that block.
    oversized_files = {
        "rows": (b"x,y\n", b"1,2\n" * 10**6, 50),
        "columns": (b"y", b",x" * 10**6, 1),
        "cells": (wide_header, wide_row * 10**4, 200),
        "bytes": (b"x,y\n", long_row * 1000, limits.MAX_BYTES // 10**7 + 1),
    }
    path = directory / "big.csv.gz"
    fit_command = [*VACUA, "fit", path, "--target", "y", "-o", directory / "m"]
    for limit, (header, block, block_count) in oversized_files.items():
        path.write_bytes(gzip.compress(header) + gzip.compress(block) * block_count)
        run = measure_command(fit_command, check=False)
        assert f"{limit}." in run.output, run.output
        print(
            f"too many {limit}: refused in {run.wall_seconds:.1f} s and {run.peak_megabytes:.0f} MB"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--training-rows", type=int, default=4000)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--table", nargs=2, action="append", default=[])
    parser.add_argument("parts", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        parts = {
            "start": benchmark_startup,
            "demo": lambda: benchmark_demo(directory),
            "tables": lambda: benchmark_tables(directory, options.table),
            "streaming": lambda: benchmark_streaming(
                directory, options.training_rows, options.rows
            ),
            "refusals": lambda: benchmark_rejections(directory),
        }
        for part in options.parts or parts:
            parts[part]()


if __name__ == "__main__":
    main()
