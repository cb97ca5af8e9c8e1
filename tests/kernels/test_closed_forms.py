"""A custom profile's `closed_form` against its dense float64 formula."""

import numpy as np
import pytest
from closed_forms import PROFILES, assert_matches_dense_formula

from vacua import Problem


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_products_match_the_dense_formula(profile):
    assert_matches_dense_formula(profile)


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_objective_matches_the_dense_formula(profile):
    X, y = np.random.default_rng(0).normal(size=(2, 20))
    gram = profile((X[:, None] - X) ** 2)
    expected = 0.1 / 2 * y @ np.linalg.solve(gram + 20 * 0.1 * np.eye(20), y)
    problem = Problem(X[:, None], y, profile, lam=0.1, intercept=False)
    assert problem.value(1.0) == pytest.approx(expected, rel=1e-10)
