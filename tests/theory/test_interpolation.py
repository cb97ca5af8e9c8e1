"""Restriction to a subspace and optimal interpolation (Section 3.1), against dense grids."""

import dense
import numpy as np
import pytest
from numpy.testing import assert_allclose
from theory.cases import KERNELS

from vacua import theory
from vacua.kernels import Gaussian, RationalQuadratic, Sobolev
from vacua.theory import Interpolant


def compute_gram(kernel, A, B=None):
    """Return the dense Gram matrix at Σ = I."""
    return dense.compute_gram(kernel, np.eye(A.shape[1]), A, B)


@pytest.mark.parametrize("kernel", [Gaussian(), Sobolev(1.5), RationalQuadratic(2)])
def test_interpolant_matches_a_fine_grid_on_each_slice(kernel):
    slices = np.array([0, 0.9, 2.5])
    centers = np.array([[-0.5], [0.0], [1.0]])
    coefficients = np.random.default_rng(0).normal(size=(3, 3, 2)) @ [1, 1j]
    f = Interpolant(kernel, slices, centers, coefficients)

    x = np.arange(-12, 12.1, 0.25)[:, None]
    slice_values = compute_gram(kernel, x, centers) @ coefficients
    grid = np.column_stack([np.tile(x[:, 0], 3), np.repeat(slices, len(x))])
    grid_values = slice_values.T.ravel()
    alpha = np.linalg.solve(compute_gram(kernel, grid) + 1e-11 * np.eye(len(grid)), grid_values)
    assert f.squared_norm == pytest.approx(np.vdot(grid_values, alpha).real, rel=1e-4)
    assert f.error < 1e-3 * f.squared_norm
    assert_allclose(f(x, slices[1]), slice_values[:, 1], atol=1e-9)

    queries = np.array([[0.2, 0.5], [1.0, 1.7], [-1.0, -1.0]])
    expected = compute_gram(kernel, queries, grid) @ alpha
    assert_allclose(f(queries[:, 0], queries[:, 1]), expected, atol=1e-3)


@pytest.mark.parametrize("kernel", [Gaussian(), Sobolev(0.5), RationalQuadratic(2)])
def test_distant_slices_become_orthogonal(kernel):
    """Corollary 3.3."""
    differences = []
    for distance in (1, 3, 30):
        f = Interpolant(kernel, [0, distance], [[0, 0], [1, 1]], [[1, 2], [1, 0]])
        differences.append(abs(f.squared_norm - f.slice_norms.sum()))
    assert differences[0] > differences[1] > differences[2]
    assert differences[2] < 1e-3 * differences[0]


@pytest.mark.parametrize("kernel", KERNELS)
def test_restriction_bound_is_tight_for_centers_in_the_subspace(kernel):
    rng = np.random.default_rng(0)
    for off_subspace_std in (0, 1e-3, 0.1, 1):
        centers = rng.normal(size=(5, 2)) * [1, off_subspace_std]
        coefficients = rng.normal(size=(5, 2)) @ [1, 1j]
        bound = theory.restriction_bound(kernel, centers, coefficients, 1)
        assert bound
        assert bound.error < 0.01 * bound.bound
        if off_subspace_std == 0:
            assert abs(bound.slack) < 1e-9
        if off_subspace_std == 1:
            assert bound.slack > 0.01


@pytest.mark.parametrize("kernel", [Sobolev(1.5), RationalQuadratic(2)])
def test_restricted_norm_matches_a_fine_grid(kernel):
    """The norm on W in Lemma 3.1 is that of the minimum-norm interpolant of f on a fine grid."""
    centers = np.array([[0, 1, 0.2], [1, -0.6, 0], [-1, 0, 0]])
    coefficients = np.array([1.0, -2 + 1j, 0.5j])
    x = np.arange(-15, 15, 0.125)[:, None]
    values = compute_gram(kernel, x * [1, 0, 0], centers) @ coefficients
    restricted_norm = np.vdot(values, np.linalg.solve(compute_gram(kernel, x), values)).real
    full_norm = np.vdot(coefficients, compute_gram(kernel, centers) @ coefficients).real
    bound = theory.restriction_bound(kernel, centers, coefficients, 1)
    assert bound.quantity == pytest.approx(restricted_norm, rel=1e-4)
    assert bound.bound == pytest.approx(full_norm)


def test_minimum_norm_extension_preserves_the_norm():
    """The minimum in Lemma 3.1 is attained by the same kernel expansion, taken on all of V."""
    kernel = Sobolev(1.5)
    centers = np.array([[-0.5], [1.0]])
    coefficients = np.array([1.0, -2])
    f = Interpolant(kernel, [0], centers, coefficients)
    subspace_norm = coefficients @ compute_gram(kernel, centers) @ coefficients
    assert f.squared_norm == pytest.approx(subspace_norm)

    queries = np.array([[0.2, 0.5], [1.0, -1.7]])
    expected = compute_gram(kernel, queries, centers * [1, 0]) @ coefficients
    assert_allclose(f(queries[:, 0], queries[:, 1]), expected, atol=1e-3)
