"""Compare the validation metrics of `vacua fit` with the saved model's metrics on all other rows.

For each metric it prints the mean reported value, the true mean, and the number of draws in which
the 95% confidence interval covered the true value. `--table PATH TARGET ROWS` replaces the built-in
tables.
"""

import argparse
import shlex
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vacua.cli import evaluate, fit
from vacua.cli.arguments import build_parser
from vacua.cli.demo import load_demo_table

METRICS = "rmse", "mae", "r2", "coverage_90", "accuracy", "auc", "brier"
MAX_TEST_ROWS = 3000


class Case(NamedTuple):
    name: str
    table: pd.DataFrame
    target: str
    training_row_count: int


def build_default_cases():
    """Return a regression and a classification case with signal, and one of each without."""
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(2000, 9))).add_prefix("x")
    return [
        Case("diabetes", load_demo_table("diabetes"), "progression", 30),
        Case("cancer", load_demo_table("cancer"), "diagnosis", 60),
        Case("noise", noise, "x0", 60),
        Case("noisy classes", noise.assign(x0=np.where(noise.x0 > 0, "a", "b")), "x0", 60),
    ]


def collect_metrics(command_module, arguments):
    """Run `command_module` with the command-line `arguments`, and return its target's metrics."""
    options = build_parser().parse_args([str(argument) for argument in arguments])
    (target_result,) = command_module.run_command(options)["test"]["targets"]
    scores = target_result["scores"]
    constant_scores = list(scores.values())[-1]
    beats_constant = "better" in constant_scores["verdicts"].values()
    return target_result | scores["vacua"] | {"beats_constant": beats_constant}


def measure_coverage(case, directory, draw_count, fit_options):
    """Print the coverage of each metric's confidence interval in `draw_count` samples of `case`."""
    training_path = directory / "train.csv"
    test_path = directory / "test.csv"
    model_path = directory / "model"
    n = case.training_row_count
    fit_arguments = ["fit", training_path, "--target", case.target, *fit_options, "-o", model_path]
    reported_draws = []
    true_draws = []
    for seed in range(draw_count):
        shuffled_table = case.table.sample(frac=1, random_state=seed)
        shuffled_table[:n].to_csv(training_path, index=False)
        shuffled_table[n : n + MAX_TEST_ROWS].to_csv(test_path, index=False)
        reported_draws.append(collect_metrics(fit, fit_arguments))
        true_draws.append(collect_metrics(evaluate, ["evaluate", model_path, test_path]))

    win_count = sum(draw["beats_constant"] for draw in reported_draws)
    print(f"{case.name}, {n} rows, {draw_count} draws: said to beat a constant in {win_count}")
    for metric in METRICS:
        if metric not in reported_draws[-1]:
            continue
        lower, upper = np.transpose([draw[f"{metric}_range"] for draw in reported_draws])
        reported_mean = np.mean([draw[metric] for draw in reported_draws])
        true_values = np.array([draw[metric] for draw in true_draws])
        covered_count = np.count_nonzero((lower <= true_values) & (true_values <= upper))
        print(
            f"  {metric}: told {reported_mean:.4g}, true {true_values.mean():.4g}, "
            f"held {covered_count}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=40)
    parser.add_argument("--table", nargs=3, action="append", default=[])
    parser.add_argument("--options", type=shlex.split, default=[], help="as --options='--folds 5'")
    arguments = parser.parse_args()
    cases = [
        Case(Path(path).name, pd.read_csv(path), target, int(row_count))
        for path, target, row_count in arguments.table
    ]
    with tempfile.TemporaryDirectory() as directory:
        for case in cases or build_default_cases():
            measure_coverage(case, Path(directory), arguments.draws, arguments.options)


if __name__ == "__main__":
    main()
