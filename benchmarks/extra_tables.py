"""Compare vacua's error with LightGBM's on tables outside the benchmark suite.

    python benchmarks/extra_tables.py

The real tables ship with scikit-learn, and the others are synthetic.
"""

import numpy as np
import pandas as pd
from peers import run_lightgbm, run_vacua
from sklearn import datasets
from suite import compute_geometric_mean, split_table


def make_step_table(n, d, rng):
    """Return X and y that suit trees: thresholds on a few of `d` skewed columns, for `n` rows."""
    X = rng.lognormal(sigma=1.5, size=(n, d))
    y = 2.0 * (X[:, 0] > 1) * (X[:, 1] < 2) + (X[:, 2] > 0.3) + np.log1p(X[:, 3]) / 2
    return X, y + rng.normal(size=n) / 3


def make_shop_table(n, rng):
    """Return X and y for `n` rows, with 500 categories and a number with missing values."""
    shop_codes = rng.zipf(1.2, n) % 500
    shop_effects = rng.normal(size=500)
    a, b = rng.normal(size=(2, n))
    X = pd.DataFrame({"shop": shop_codes.astype(str), "a": a, "b": np.where(b > 1, np.nan, b)})
    return X, shop_effects[shop_codes] + np.sin(2 * a) * b + rng.normal(size=n) / 3


def generate_tables(rng):
    """Yield each table's name, whether it is a classification, and its (X, y)."""
    yield "diabetes", False, datasets.load_diabetes(return_X_y=True)
    yield "breast cancer", True, datasets.load_breast_cancer(return_X_y=True)
    yield "wine", True, datasets.load_wine(return_X_y=True)
    yield "digits", True, datasets.load_digits(return_X_y=True)
    yield "Friedman 1", False, datasets.make_friedman1(3000, 20, noise=1, random_state=0)
    yield "Friedman 3", False, datasets.make_friedman3(2000, noise=0.05, random_state=0)
    imbalanced_data = datasets.make_classification(
        6000, 20, n_informative=6, weights=[0.97], random_state=0
    )
    yield "rare class", True, imbalanced_data
    wide_data = datasets.make_classification(
        2500, 500, n_informative=5, n_clusters_per_class=4, random_state=0
    )
    yield "5 of 500", True, wide_data
    yield "steps in 20", False, make_step_table(4000, 20, rng)
    yield "steps in 600", False, make_step_table(2500, 600, rng)
    yield "shops", False, make_shop_table(6000, rng)


def main():
    rng = np.random.default_rng(0)
    ratios = []
    for name, is_classification, (X, y) in generate_tables(rng):
        order = rng.permutation(len(y))
        frame = pd.DataFrame(X).rename(columns=str).iloc[order]
        if is_classification:
            table = split_table(name, len(np.unique(y)), frame, y[order])
        else:
            table = split_table(name, 0, frame, y[order, None])
        ratio = table.compute_error(run_vacua(table)) / table.compute_error(run_lightgbm(table))
        ratios.append(ratio)
        print(f"{name:15} {ratio:.2f}", flush=True)
    print(f"geometric mean  {compute_geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
