"""The parsed training rows can be recovered from an ensemble's encoded features."""

import numpy as np
import pandas as pd
import pytest

from vacua import KernelLearningRegressor
from vacua.storage.raw_rows import recover_raw_rows


@pytest.mark.parametrize("metric", ["auto", "diagonal"])
def test_every_column_kind_round_trips(metric):
    rng = np.random.default_rng(0)
    n = 60
    words = ["red", "green", "fast", "slow", "car", "boat", "old", "new"]
    X = pd.DataFrame(
        {
            "x": np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
            "z": rng.normal(size=n),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
            "pair": rng.choice(["a", "b"], n),
            "color": rng.choice(np.array(["r", "g", "b", None]), n),
            "note": rng.choice([" ".join(rng.choice(words, 4)) for _ in range(30)], n),
            "empty": np.nan,
            "grade": pd.Categorical.from_codes(
                np.repeat([0, 1, 3, -1], [45, 3, 10, 2]), list("abcd"), ordered=True
            ),
        }
    )
    model = KernelLearningRegressor(metric=metric, time_budget=0.2).fit(X, X.z + rng.normal(size=n))
    actual = recover_raw_rows(model.encoder_, model.dataset_.X)[model.dataset_.row_indices]
    np.testing.assert_allclose(actual, model.encoder_.parse_table(X), atol=1e-12)
