"""The groups of duplicate rows that must share a fold."""

import numpy as np

from vacua.preprocessing.duplicates import find_duplicate_groups


def test_near_duplicates_are_grouped_but_not_a_lattice_or_a_category():
    rng = np.random.default_rng(0)
    X = np.tile(rng.normal(size=(100, 8)), (3, 1)) + 0.01 * rng.normal(size=(300, 8))
    groups = find_duplicate_groups(X, rng.normal(size=(300, 1))).reshape(3, 100)
    assert (groups == groups[0]).all()
    assert len(set(groups[0])) == 100
    for x in (np.arange(300.0), np.arange(300.0) % 5):
        assert len(set(find_duplicate_groups(x[:, None], x[:, None]))) == 300
