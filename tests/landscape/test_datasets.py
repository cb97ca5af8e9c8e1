"""The generators in `vacua.datasets` follow the paper's formulas."""

import numpy as np
import pytest

from vacua import datasets


def compute_ripple(x, center, scale):
    z = (x - center) / scale
    return np.sin(z) / np.exp(z * z)


@pytest.mark.parametrize(
    ("sample", "formula"),
    [
        (datasets.single_scale(scale=3), lambda x: np.sin(x / 3)),
        (
            datasets.two_scale(),
            lambda x: np.sin(x) + compute_ripple(x, 1, 0.01) + compute_ripple(x, -1, 0.01),
        ),
        (datasets.nested_scale(), lambda x: np.sin(x) + compute_ripple(x, 0, 0.01)),
        (
            datasets.multi_scale(),
            lambda x: (
                compute_ripple(x, 0, 1) + compute_ripple(x, 5, 0.03) + compute_ripple(x, -5, 0.001)
            ),
        ),
    ],
)
def test_targets_match_the_papers_formulas(sample, formula):
    X, y = sample
    with np.errstate(over="ignore"):
        assert y == pytest.approx(formula(X[:, 0]), abs=1e-9)


def test_clusters_have_their_probabilities_scales_and_shapes():
    shapes = [np.random.Generator.standard_normal, lambda rng, n: rng.uniform(-1, 1, n)]
    X, y = datasets.cluster_family(
        20000, [1, 0.01], [0, 50], np.tanh, shapes, probabilities=[3, 1], noise=0.5, noise_columns=2
    )
    assert X.shape == (20000, 3)
    x = X[:, 0]
    is_narrow = x > 25
    assert is_narrow.mean() == pytest.approx(0.25, rel=0.04)
    assert x[~is_narrow].std() == pytest.approx(1, rel=0.04)
    assert np.ptp(x[is_narrow]) == pytest.approx(0.02, rel=0.04)
    assert np.std(y - np.tanh(x) - np.tanh((x - 50) / 0.01)) == pytest.approx(0.5, rel=0.03)


def test_target_depends_only_on_the_active_columns():
    X, y = datasets.variable_selection(50, 5)
    assert y == pytest.approx(np.sin(X[:, 0]) + np.cos(X[:, 1]))
    assert np.array_equal(datasets.variable_selection(50, 5)[0], X)
    assert not np.array_equal(datasets.variable_selection(50, 5, random_state=1)[0], X)


@pytest.mark.parametrize(
    "arguments",
    [{"n": 0}, {"scales": [1, 0, 1]}, {"centres": [0]}, {"probabilities": [1]}, {"noise": -1}],
)
def test_error_names_the_invalid_argument(arguments):
    (name,) = arguments
    with pytest.raises(ValueError, match=name):
        datasets.multi_scale(**arguments)
