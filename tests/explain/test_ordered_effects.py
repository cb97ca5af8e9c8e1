"""The effect of an ordered categorical."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from vacua import KernelLearningRegressor


def test_effect_and_its_plot_keep_the_order_of_the_levels():
    rng = np.random.default_rng(0)
    levels = [f"grade {k}" for k in rng.permutation(40)]
    ranks = np.arange(80) % 40
    X = pd.DataFrame({"grade": pd.Categorical.from_codes(ranks, levels, ordered=True)})
    y = np.sin(ranks / 8)
    model = KernelLearningRegressor(metric="scalar").fit(X, y + rng.normal(size=80) / 20)
    effect = model.effect("grade")
    assert effect.value.tolist() == levels
    np.testing.assert_allclose(effect.effect, y[:40] - y.mean(), atol=0.1)
    ax = model.plot_effect("grade", ax=Figure().add_subplot())
    assert [label.get_text() for label in ax.get_yticklabels()] == levels
