"""`random_state=None` follows `np.random.seed`, as in scikit-learn."""

import numpy as np
import pytest

from vacua import KernelLearningRegressor, datasets

X, Y = datasets.multi_scale(30)


@pytest.mark.parametrize(
    "draw_values",
    [
        lambda: KernelLearningRegressor(random_state=None).fit(X, Y).predict(X + 0.1),
        lambda: KernelLearningRegressor(metric="scalar").fit(X, Y).sample_y(X, random_state=None),
        lambda: datasets.multi_scale(30, random_state=None)[1],
    ],
    ids=["fit", "sample_y", "datasets"],
)
def test_none_follows_the_global_seed(draw_values):
    results = []
    for seed in (1, 1, 2):
        np.random.seed(seed)  # noqa: NPY002
        results.append(draw_values().tolist())
    assert results[0] == results[1] != results[2]
