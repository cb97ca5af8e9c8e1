"""A synthetic table with numbers, missing values, and frequent and rare categories."""

from typing import NamedTuple

import numpy as np
import pandas as pd


class Loans(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray


def make_loans(n, seed):
    """Return n rows whose target rises with "income", falls with "debt", and varies by "region"."""
    rng = np.random.default_rng(seed)
    income = rng.lognormal(10, 0.5, n)
    debt = rng.uniform(0, 1, n) + np.log(income) / 5 - 2
    region = rng.choice(["north", "south", "east"], n)
    y = 2 * np.log(income) - 20 - 2 * debt**2 + 1 + (region == "north") + rng.normal(0, 0.6, n)
    X = pd.DataFrame(
        {
            "income": income,
            "debt": np.where(rng.random(n) < 0.1, np.nan, debt),
            "age": rng.integers(20, 70, n),
            "region": np.where(rng.random(n) < 0.05, None, region),
            "employer": [f"firm{code}x" for code in rng.zipf(1.7, n)],
        }
    )
    return Loans(X, y)
