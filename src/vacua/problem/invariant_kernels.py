"""Translation-invariant kernels that need not be radial (Section 2.1)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import override

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from vacua import backends
from vacua.backends import Points
from vacua.kernels import Profile, Term
from vacua.problem.arrays import from_real_columns, to_real_columns
from vacua.problem.pairwise import map_row_blocks
from vacua.problem.spectral_quadrature import build_spectral_rule
from vacua.problem.validation import check_finite_array, check_points, check_profile, check_weights
from vacua.problem.waves import compute_plane_waves, sum_plane_waves

_MIN_NODE_COUNT = 32
_REPLICATE_COUNT = 4


class InvariantKernel(ABC):
    """A kernel K(z − z′) on `dimension` coordinates.

    In its methods, `Z` has shape (n, dimension). `alpha`, real or complex and of shape
    (n, targets), holds the coefficients of the expansion f = Σ α_j K(· − z_j).
    """

    dimension: int

    def __call__(self, Z: ArrayLike) -> np.ndarray:
        """Return K(z) for each row of `Z`, as an array of shape (n,)."""
        queries = check_points(Z, self.dimension)
        origin = np.zeros((1, self.dimension))
        return self.evaluate_expansion(queries, origin, np.ones((1, 1)))[:, 0]

    @abstractmethod
    def evaluate_expansion(
        self, queries: np.ndarray, Z: np.ndarray, alpha: np.ndarray
    ) -> np.ndarray:
        """Return the expansion of `alpha` on `Z` at m `queries`, with shape (m, targets)."""

    @abstractmethod
    def compute_feature_gradients(self, Z: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        """Return Re(ᾱ_i ∇f(z_i)), summed over the targets of `alpha`, with the shape of `Z`."""

    @abstractmethod
    def solve(self, Z: np.ndarray, ridge: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return (M + diag(`ridge`))⁻¹ `y`, of shape (n, targets), for the Gram matrix M of `Z`."""

    @abstractmethod
    def reduced(self, coordinates: Sequence[int]) -> InvariantKernel:
        """Return the kernel of Lemma 3.1 on `coordinates`: K with the others set to zero."""

    def build_replicates(self) -> Sequence[InvariantKernel]:
        """Return coarser quadrature approximations of this kernel, or none if it is exact."""
        return []


class ProductKernel(InvariantKernel):
    """The kernel K(z) = Π 𝒦_k(z_k²), a product of one profile per coordinate.

    Call it on `Z` of shape (n, dimension) to evaluate K. A solve stores an (n, n) Gram matrix.

    Args:
        profiles: The profiles 𝒦_k. Their number is the kernel's `dimension`.
    """

    def __init__(self, profiles: Sequence[Profile]) -> None:
        self.profiles = [check_profile(profile) for profile in profiles]
        self.dimension = len(self.profiles)
        if self.dimension == 0:
            raise ValueError("A ProductKernel needs at least one profile.")

    def _split_coordinates(self, Z: np.ndarray) -> list[Points]:
        """Return each column of `Z` as points under that coordinate's profile."""
        return [Points([Term(profile)], [Z[:, [k]]]) for k, profile in enumerate(self.profiles)]

    @override
    def evaluate_expansion(
        self, queries: np.ndarray, Z: np.ndarray, alpha: np.ndarray
    ) -> np.ndarray:
        query_axes = self._split_coordinates(queries)
        center_axes = self._split_coordinates(Z)

        def compute_block(rows: slice) -> np.ndarray:
            return _compute_product_gram(query_axes, center_axes, rows) @ alpha

        return map_row_blocks(compute_block, len(queries), len(Z) * self.dimension)

    @override
    def compute_feature_gradients(self, Z: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        axes = self._split_coordinates(Z)
        alpha_columns = to_real_columns(alpha)

        def compute_block(rows: slice) -> np.ndarray:
            factors = [backends.compute_gram(axis[rows], axis) for axis in axes]
            # Prefix and suffix products omit factor k, where a division by it could be 0/0.
            suffix_products = [*np.cumprod(factors[:0:-1], axis=0)[::-1], 1.0]
            weighted_prefix = np.dot(alpha_columns[rows], alpha_columns.T)
            gradient_columns = []
            for k, axis in enumerate(axes):
                differences = Z[rows, k, None] - Z[:, k]
                derivatives = 2 * backends.compute_gram(axis[rows], axis, order=1) * differences
                terms = weighted_prefix * derivatives * suffix_products[k]
                gradient_columns.append(terms.sum(axis=1))
                weighted_prefix *= factors[k]
            return np.column_stack(gradient_columns)

        return map_row_blocks(compute_block, len(Z), len(Z) * self.dimension)

    @override
    def solve(self, Z: np.ndarray, ridge: np.ndarray, y: np.ndarray) -> np.ndarray:
        n = len(Z)
        axes = self._split_coordinates(Z)
        backends.require_memory(8 * n * n, f"A ProductKernel on {n:,} rows", "Use fewer rows.")
        matrix = np.zeros((n, n))

        def fill_lower_triangle(rows: slice) -> np.ndarray:
            leading_axes = [axis[: rows.stop] for axis in axes]
            matrix[rows, : rows.stop] = _compute_product_gram(axes, leading_axes, rows)
            return np.zeros(0)

        map_row_blocks(fill_lower_triangle, n, n)
        matrix.flat[:: n + 1] += ridge
        alpha = backends.solve_cholesky(backends.compute_cholesky(matrix), to_real_columns(y))
        return from_real_columns(alpha, y)

    @override
    def reduced(self, coordinates: Sequence[int]) -> ProductKernel:
        """Return the kernel of Lemma 3.1: the product of the profiles at `coordinates`."""
        return ProductKernel([self.profiles[k] for k in coordinates])


def _compute_product_gram(
    row_axes: list[Points], column_axes: list[Points], rows: slice
) -> np.ndarray:
    """Return `rows` of the elementwise product of the coordinates' Gram matrices."""
    factors = [
        backends.compute_gram(row_axis[rows], column_axis)
        for row_axis, column_axis in zip(row_axes, column_axes, strict=True)
    ]
    return np.prod(factors, axis=0)


class SpectralKernel(InvariantKernel):
    """The kernel K(z) = Σ w_j exp(2πi⟨z, ω_j⟩): equation (5) for a discrete spectrum.

    Call it on `Z` of shape (n, dimension) to evaluate K. Unless the spectrum is even, K is
    complex, and so is the minimizer.

    Args:
        frequencies: The frequencies ω_j, of shape (m, dimension), or (m,) on a line.
        weights: The non-negative weights w_j, of shape (m,) and equal by default. They are
            normalized to sum to 1.
    """

    def __init__(self, frequencies: ArrayLike, weights: ArrayLike | None = None) -> None:
        frequencies = check_points(check_finite_array("frequencies", frequencies))
        weights = check_weights(weights, len(frequencies))
        self.frequencies = frequencies[weights > 0]
        self.weights = weights[weights > 0] / weights.sum()
        self.dimension = frequencies.shape[1]
        self.is_even = _is_even_spectrum(self.frequencies, self.weights)
        # For a quadrature of a density: maps a seed offset to another rule with half the nodes.
        self._build_replicate: Callable[[int], SpectralKernel] | None = None

    @classmethod
    def from_density(
        cls,
        density: Callable[[np.ndarray], ArrayLike],
        dimension: int = 1,
        nodes: int = 2048,
        random_state: int = 0,
    ) -> SpectralKernel:
        """Approximate the kernel of a spectral density k_V by quadrature.

        The nodes adapt to the width and the tails of the density along each axis.

        Args:
            density: The function k_V, which maps frequencies of shape (m, dimension) to m
                non-negative values and integrates to 1.
            dimension: The number of coordinates of the kernel.
            nodes: The approximate number of frequencies, at least 32. Heavy tails and high
                dimensions need more; `InvariantProblem.error` shows whether there are enough.
            random_state: The seed of the quadrature rule.

        Returns:
            The kernel whose spectrum is the quadrature rule.

        Raises:
            HypothesisError: If `density` is negative or does not integrate to 1.
        """
        if dimension < 1 or nodes < _MIN_NODE_COUNT:
            raise ValueError(
                f"dimension must be at least 1 and nodes at least {_MIN_NODE_COUNT}, "
                f"not {dimension} and {nodes}."
            )
        rule = build_spectral_rule(density, dimension, nodes, np.random.default_rng(random_state))

        def build_replicate(seed_offset: int) -> SpectralKernel:
            node_count = max(nodes // 2, _MIN_NODE_COUNT)
            return cls.from_density(density, dimension, node_count, random_state + seed_offset)

        kernel = cls(rule.nodes, rule.weights)
        kernel._build_replicate = build_replicate
        return kernel

    def _compute_amplitudes(self, Z: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        """Return the amplitude of each frequency in Σ α_j K(· − z_j), with shape (m, targets)."""
        return self.weights[:, None] * sum_plane_waves(-self.frequencies, Z, alpha)

    @override
    def evaluate_expansion(
        self, queries: np.ndarray, Z: np.ndarray, alpha: np.ndarray
    ) -> np.ndarray:
        values = sum_plane_waves(queries, self.frequencies, self._compute_amplitudes(Z, alpha))
        return values.real if self.is_even and np.isrealobj(alpha) else values

    @override
    def compute_feature_gradients(self, Z: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        amplitudes = self._compute_amplitudes(Z, alpha)
        gradient_amplitudes = 2j * np.pi * amplitudes[:, :, None] * self.frequencies[:, None]
        gradients = sum_plane_waves(
            Z, self.frequencies, gradient_amplitudes.reshape(len(amplitudes), -1)
        )
        return np.einsum("it,itk->ik", alpha.conj(), gradients.reshape(*alpha.shape, -1)).real

    @override
    def solve(self, Z: np.ndarray, ridge: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Solve the ridge regression in the dual or the primal form, whichever is smaller.

        Args:
            Z: The points, of shape (n, dimension), whose Gram matrix is M.
            ridge: The positive diagonal that is added to M, of shape (n,).
            y: The right-hand sides, of shape (n, targets).

        Returns:
            (M + diag(ridge))⁻¹ y, of shape (n, targets).
        """
        n = len(Z)
        frequency_count = len(self.weights)
        backends.require_memory(
            48 * n * frequency_count,
            f"A SpectralKernel of {frequency_count:,} frequencies on {n:,} rows",
            "Use fewer of either.",
        )
        # With B = Φ / √ridge, the system is (BB* + I) (√ridge α) = y / √ridge.
        ridge_root = np.sqrt(ridge)[:, None]
        B = self._compute_fourier_features(Z) / ridge_root
        scaled_y = y / ridge_root
        adjoint = B.conj().T
        if B.shape[1] < n:
            # The Woodbury identity: (BB* + I)⁻¹ = I − B (B*B + I)⁻¹ B*.
            factor = linalg.cho_factor(adjoint @ B + np.eye(B.shape[1]))
            scaled_alpha = scaled_y - B @ linalg.cho_solve(factor, adjoint @ scaled_y)
        else:
            factor = linalg.cho_factor(B @ adjoint + np.eye(n))
            scaled_alpha = linalg.cho_solve(factor, scaled_y)
        return scaled_alpha / ridge_root

    def _compute_fourier_features(self, Z: np.ndarray) -> np.ndarray:
        """Return the features Φ of `Z`, with M = ΦΦ*. They are real for an even spectrum."""
        if not self.is_even:
            waves = compute_plane_waves(Z, self.frequencies) * np.sqrt(self.weights)
            return waves[:, 0] + 1j * waves[:, 1]
        # Each pair ±ω gives one cosine and one sine. In sorted order, the k-th frequency from the
        # end is the negative of the k-th from the start.
        order = np.lexsort(self.frequencies.T)
        first_half = order[: (len(order) + 1) // 2]
        mirrored_half = order[::-1][: len(first_half)]
        pair_weights = self.weights[first_half] + self.weights[mirrored_half]
        # With an odd count, the middle frequency is 0 and is its own mirror image.
        pair_weights[len(order) // 2 :] /= 2
        waves = compute_plane_waves(Z, self.frequencies[first_half]) * np.sqrt(pair_weights)
        return waves.reshape(len(Z), -1)

    @override
    def reduced(self, coordinates: Sequence[int]) -> SpectralKernel:
        """Return the kernel of Lemma 3.1, whose spectrum is the marginal on `coordinates`."""
        kernel = SpectralKernel(self.frequencies[:, list(coordinates)], self.weights)
        build_replicate = self._build_replicate
        if build_replicate is not None:
            kernel._build_replicate = lambda offset: build_replicate(offset).reduced(coordinates)
        return kernel

    @override
    def build_replicates(self) -> list[SpectralKernel]:
        if self._build_replicate is None:
            return []
        return [self._build_replicate(offset) for offset in range(1, _REPLICATE_COUNT + 1)]


def _is_even_spectrum(frequencies: np.ndarray, weights: np.ndarray) -> bool:
    """Return whether the spectrum is invariant under ω ↦ −ω, so that the kernel is real."""
    ascending = np.lexsort(frequencies.T)
    descending = np.lexsort(-frequencies.T)
    if not np.array_equal(frequencies[ascending], -frequencies[descending]):
        return False
    return np.allclose(weights[ascending], weights[descending], rtol=1e-12, atol=0)
