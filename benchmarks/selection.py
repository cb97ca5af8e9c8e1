"""Check that the default regressor selects the true features and linear projections.

    python benchmarks/selection.py [--seeds 10] [--rows N] [SETTING ...]

The functions are those of Chen, Li, Liu and Ruan (arXiv 2310.11736), with noise 0.1. The setting
`uneven` has others, on which a few rows have much larger errors, some with a weak third feature.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
from scipy import linalg, stats

from vacua import KernelLearningRegressor

# Each function of the first five columns, and the directions that it depends on.
FUNCTIONS = {
    "linear": (lambda a, b, c, d, e: a + b + c, [[1, 1, 1, 0, 0]]),
    "product": (lambda a, b, c, d, e: a * b, [[1, 0, 0, 0, 0], [0, 1, 0, 0, 0]]),
    "cubic": (
        lambda a, b, c, d, e: 0.1 * (a + b + c) ** 3 + np.tanh(a + c + e),
        [[1, 1, 1, 0, 0], [1, 0, 1, 0, 1]],
    ),
    "mixed": (
        lambda a, b, c, d, e: 2 * a + 2 * b + (b + c) ** 2 + (d - 0.5) ** 3,
        [[1, 1, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 1, 0]],
    ),
    "zero": (lambda a, b, c, d, e: np.zeros_like(a), np.zeros((0, 5))),
}
SHAPES = {"sparse": (300, 50), "rotated": (1000, 20), "correlated": (300, 50)}
MIN_SUBSPACE_SCORE = 0.95

# Each function of three columns and a noise, and the number of columns that it uses. The third
# column is scaled to gain 25 nats against unit noise.
UNEVEN_FUNCTIONS = {
    "steps": (lambda a, b, c, noise: 1.0 * (a > 0.5) + (b > -0.3) + noise / 10, 2),
    "box": (lambda a, b, c, noise: 1.0 * (a > 0) * (b > -0.5) + noise / 10, 2),
    "xor": (lambda a, b, c, noise: np.sign(a * b) + noise / 2, 2),
    "growing noise": (lambda a, b, c, noise: np.sin(2 * a) + b + noise * np.exp(a) / 4, 2),
    "steps, weak": (lambda a, b, c, noise: 1.0 * (a > 0.5) + (b > -0.3) + c / 5 + noise / 10, 3),
    "smooth, weak": (lambda a, b, c, noise: np.sin(2 * a) + b + 0.3 * (c + noise), 3),
}


class TrialResult(NamedTuple):
    rank: int
    has_true_rank: bool
    has_true_support: bool
    subspace_score: float

    @property
    def is_correct(self):
        has_true_subspace = self.subspace_score >= MIN_SUBSPACE_SCORE
        return self.has_true_rank and self.has_true_support and has_true_subspace


def benchmark_uneven_functions(seed_count, row_count=None):
    """Print how many of `seed_count` fits select a useless column, and how many miss a true one."""
    for name, (function, informative_count) in UNEVEN_FUNCTIONS.items():
        supports = []
        for seed in range(seed_count):
            n = row_count or (300, 800, 1900)[seed % 3]
            X, noise = np.hsplit(np.random.default_rng(seed).normal(size=(n, 8)), [7])
            y = function(X[:, 0], X[:, 1], X[:, 2] * (50 / n) ** 0.5, noise[:, 0])
            supports.append(KernelLearningRegressor(random_state=seed).fit(X, y).get_support())
        informative_support, useless_support = np.hsplit(np.array(supports), [informative_count])
        false_positive_count = useless_support.any(axis=1).sum()
        false_negative_count = (~informative_support).any(axis=1).sum()
        print(
            f"uneven     {name:14} of {seed_count}, {false_positive_count} take a useless column "
            f"and {false_negative_count} miss a cause",
            flush=True,
        )


def run_trial(setting, function_name, seed, row_count=None):
    """Fit one sample of `function_name` in `setting`, and compare the result with the truth."""
    rng = np.random.default_rng(seed)
    n, d = SHAPES[setting]
    function, directions = FUNCTIONS[function_name]
    X = rng.normal(size=(row_count or n, d))
    true_directions = np.pad(directions, [(0, 0), (0, d - 5)])
    if setting == "correlated":
        X = X @ linalg.cholesky(linalg.toeplitz(0.5 ** np.arange(d)))
    y = function(*X[:, :5].T) + 0.1 * rng.normal(size=len(X))
    if setting == "rotated":
        rotation = stats.ortho_group.rvs(d, random_state=rng)
        X = X @ rotation
        true_directions = true_directions @ rotation

    model = KernelLearningRegressor(random_state=seed).fit(X, y)
    true_rank = len(true_directions)
    true_support = true_directions.any(axis=0)
    if true_rank and model.rank_:
        angles = linalg.subspace_angles(true_directions.T, model.components_.T)
        subspace_score = (np.cos(angles) ** 2).sum() / true_rank
    else:
        subspace_score = float(model.rank_ == true_rank)
    return TrialResult(
        rank=model.rank_,
        has_true_rank=model.rank_ == true_rank,
        has_true_support=setting == "rotated" or (model.get_support() == true_support).all(),
        subspace_score=subspace_score,
    )


def benchmark_setting(setting, seed_count, row_count=None):
    """Print how many of `seed_count` fits are correct, for each function in `setting`."""
    for name in FUNCTIONS:
        start_time = time.perf_counter()
        trials = [run_trial(setting, name, seed, row_count) for seed in range(seed_count)]
        seconds_per_fit = (time.perf_counter() - start_time) / seed_count
        correct_count = sum(trial.is_correct for trial in trials)
        true_support_count = sum(trial.has_true_support for trial in trials)
        min_score = min(trial.subspace_score for trial in trials)
        ranks = np.array([trial.rank for trial in trials])
        print(
            f"{setting:10} {name:8} all right {correct_count}/{seed_count}  "
            f"variables {true_support_count}  lowest score {min_score:.3f}  "
            f"ranks {ranks}  {seconds_per_fit:.1f} s a fit",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=[*SHAPES, "uneven"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rows", type=int)
    options = parser.parse_args()
    for setting in options.settings:
        if setting == "uneven":
            benchmark_uneven_functions(options.seeds, options.rows)
        else:
            benchmark_setting(setting, options.seeds, options.rows)


if __name__ == "__main__":
    main()
