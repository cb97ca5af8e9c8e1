"""Restriction of a function to a subspace W, and interpolation of parallel slices (Section 3.1).

W consists of the first coordinates of V and W′ of the others, with Σ = I. A radial kernel restricts
to the same profile, so k_W is `spectral_density` in the dimension of W.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from scipy.spatial.distance import cdist

from vacua import backends
from vacua.backends import Points
from vacua.kernels import Profile, Term
from vacua.kernels.spectral import HypothesisError, gaussian_sum, spectral_density
from vacua.problem.arrays import from_real_columns, to_real_columns
from vacua.problem.invariant_kernels import SpectralKernel
from vacua.problem.pairwise import map_row_blocks
from vacua.problem.validation import check_finite_array, check_points, check_profile
from vacua.problem.waves import compute_plane_waves, sum_plane_waves
from vacua.theory.base import Bound

_NODE_COUNT = 2048
_HIGH_FREQUENCY_QUANTILE = 0.98


class _SubspaceSpectrum:
    """Quadrature nodes for k_W, with the matrix M(ω) of (20) at each node.

    The nodes cannot resolve the oscillations at high frequencies. An integral therefore uses a
    control variate: M's average over those frequencies is integrated in closed form, and the nodes
    integrate only the remainder, which is 0 for the Gaussian kernel. The average is stored as an
    extra last node of weight 0.

    Attributes:
        frequencies: Shape (nodes, dim W).
        weights: Shape (nodes,).
        rates: The rates of the kernel's Gaussian terms (the measure ν of (37)), of shape (terms,).
        term_fractions: Each term's fraction of k_W at each node, of shape (nodes, terms). M(ω) is
            the mixture, with these weights, of the terms' Gram matrices on the slices.
    """

    def __init__(self, kernel: Profile, rule: SpectralKernel) -> None:
        self.kernel = kernel
        self._rule = rule
        terms = gaussian_sum(kernel)
        self.rates = terms.rates
        squared_norms = (rule.frequencies**2).sum(axis=1)
        fractions = special.softmax(
            terms.compute_log_spectra(squared_norms, rule.dimension), axis=1
        )
        threshold = np.quantile(
            squared_norms, _HIGH_FREQUENCY_QUANTILE, method="inverted_cdf", weights=rule.weights
        )
        is_high = squared_norms >= threshold
        high_fractions = np.average(fractions[is_high], axis=0, weights=rule.weights[is_high])
        self.term_fractions = np.vstack([fractions, high_fractions])
        self.frequencies = np.vstack([rule.frequencies, np.zeros(rule.dimension)])
        self.weights = np.append(rule.weights, 0)

    @classmethod
    def from_profile(cls, kernel: Profile, dimension: int) -> Self:
        """Return the spectrum of `kernel` on a subspace of `dimension` coordinates."""
        density = partial(spectral_density, check_profile(kernel))
        return cls(kernel, SpectralKernel.from_density(density, dimension, _NODE_COUNT))

    def estimate_error(
        self, integrate: Callable[[_SubspaceSpectrum], float], value: float
    ) -> float:
        """Return the largest change of `integrate` from `value`, on 4 rules with half the nodes."""
        replicates = (
            _SubspaceSpectrum(self.kernel, rule) for rule in self._rule.build_replicates()
        )
        return max(abs(integrate(replicate) - value) for replicate in replicates)

    def compute_slice_correlations(self, squared_distances: np.ndarray) -> np.ndarray:
        """Return M(ω) between slices at `squared_distances`, with the nodes as a new last axis."""
        return np.exp(-squared_distances[..., None] * self.rates) @ self.term_fractions.T

    def compute_fourier_transform(
        self, centers: np.ndarray, coefficients: np.ndarray
    ) -> np.ndarray:
        """Return ĝ / k_W at each node, of shape (nodes, k), for k expansions g on `centers`."""
        return sum_plane_waves(-self.frequencies, centers, coefficients)


def _evaluate_expansions(
    kernel: Profile, X: np.ndarray, centers: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return Σ_a coefficients_a K(x − centers_a) at each row of `X`, without quadrature."""
    terms = [Term(kernel)]
    columns = backends.multiply_gram(
        Points(terms, [X]), Points(terms, [centers]), to_real_columns(coefficients)
    )
    return from_real_columns(columns, coefficients)


def _compute_inner_products(
    kernel: Profile, centers: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return the RKHS inner products of the expansions in the columns of `coefficients`."""
    return coefficients.conj().T @ _evaluate_expansions(kernel, centers, centers, coefficients)


def restriction_bound(
    kernel: Profile, centres: ArrayLike, coefficients: ArrayLike, dimension: int
) -> Bound:
    """Evaluate Lemma 3.1: restricting f to a subspace W does not increase its RKHS norm.

    The function is f = Σ_j coefficients_j K(· − centres_j). The two norms are equal if every
    center lies in W.

    Args:
        kernel: The radial profile of K, a sum of Gaussians.
        centres: The centers of f, of shape (n, d).
        coefficients: Real or complex, of shape (n,).
        dimension: The number of leading coordinates that form W, with 0 < `dimension` < d.

    Returns:
        The bound ‖f restricted to W‖² ≤ ‖f‖², whose `error` is that of the quadrature.
    """
    centers = check_points(centres)
    coefficients = check_finite_array("coefficients", coefficients, allow_complex=True)
    n, d = centers.shape
    if coefficients.shape != (n,):
        raise ValueError(f"coefficients must have shape {(n,)}, not {coefficients.shape}.")
    if not 0 < dimension < d:
        raise ValueError(
            f"dimension must be positive and below the {d} columns of centres, not {dimension}."
        )
    spectrum = _SubspaceSpectrum.from_profile(kernel, dimension)
    # For centers (x_j, y_j) in W × W′, ĝ/k_W = Σ_j c_j M(ω; y_j) exp(−2πi⟨ω, x_j⟩), and M is a
    # mixture over ν of Gaussians in y.
    projected_centers = centers[:, :dimension]
    squared_distances = (centers[:, dimension:] ** 2).sum(axis=1)
    term_coefficients = coefficients[:, None] * np.exp(-np.outer(squared_distances, spectrum.rates))

    def compute_restricted_norm(rule: _SubspaceSpectrum) -> float:
        high_fractions = rule.term_fractions[-1]
        control_coefficients = term_coefficients @ high_fractions
        control = _compute_inner_products(kernel, projected_centers, control_coefficients).real
        term_transforms = rule.compute_fourier_transform(projected_centers, term_coefficients)
        transform = (term_transforms * rule.term_fractions).sum(axis=1)
        remainder = np.abs(transform) ** 2 - np.abs(term_transforms @ high_fractions) ** 2
        return float(control + rule.weights @ remainder)

    restricted_norm = compute_restricted_norm(spectrum)
    return Bound(
        "Lemma 3.1",
        restricted_norm,
        _compute_inner_products(kernel, centers, coefficients).real.item(),
        scale=np.abs(coefficients).sum() ** 2,
        error=spectrum.estimate_error(compute_restricted_norm, restricted_norm),
    )


class Interpolant:
    """The optimal interpolant of Lemma 3.2, which is prescribed on parallel slices.

    It is the f of minimum RKHS norm with f(x, `slices[i]`) = gᵢ(x) for all x in W, where
    gᵢ = Σ_a `coefficients[a, i]` K(· − `centres[a]`). One slice gives the extension of Lemma 3.1.
    Call it as `f(x, y)`, with rows x of W and rows y of W′.

    Args:
        kernel: The radial profile of K, a sum of Gaussians.
        slices: The positions of the slices, of shape (m, dim W′), or (m,) on a line.
        centres: The centers of the gᵢ, of shape (n, dim W), or (n,) on a line.
        coefficients: Real or complex, of shape (n, m), or (n,) for one slice.

    Raises:
        HypothesisError: If two slices are numerically indistinguishable under the kernel.
    """

    def __init__(
        self, kernel: Profile, slices: ArrayLike, centres: ArrayLike, coefficients: ArrayLike
    ) -> None:
        self.slices = check_points(slices)
        self.centres = check_points(centres)
        coefficients = check_finite_array("coefficients", coefficients, allow_complex=True)
        self.coefficients = coefficients[:, None] if coefficients.ndim == 1 else coefficients
        slice_count = len(self.slices)
        expected_shape = (len(self.centres), slice_count)
        if self.coefficients.shape != expected_shape:
            raise ValueError(
                f"coefficients must have shape {expected_shape}, not {coefficients.shape}."
            )
        backends.require_memory(
            32 * _NODE_COUNT * slice_count**2,
            f"Interpolating {slice_count} slices",
            "Use fewer slices.",
        )
        self._kernel = kernel
        self._spectrum = _SubspaceSpectrum.from_profile(kernel, self.centres.shape[1])
        self._inverses = self._invert_slice_correlations(self._spectrum)
        self._transforms = self._spectrum.compute_fourier_transform(self.centres, self.coefficients)

    def _invert_slice_correlations(self, spectrum: _SubspaceSpectrum) -> np.ndarray:
        """Return M(ω)⁻¹ at each node of `spectrum`, with shape (nodes, m, m)."""
        M = spectrum.compute_slice_correlations(cdist(self.slices, self.slices, "sqeuclidean")).T
        if np.linalg.eigvalsh(M).min() < 1e-12:
            raise HypothesisError(
                "Lemma 3.2 needs distinct slices, and these are so close that the matrix M of (20) "
                "is numerically singular."
            )
        return np.linalg.inv(M)

    @cached_property
    def _inner_products(self) -> np.ndarray:
        return _compute_inner_products(self._kernel, self.centres, self.coefficients)

    @property
    def slice_norms(self) -> np.ndarray:
        """The squared norms ‖gᵢ‖² on W, of shape (m,).

        As the slices move apart, `squared_norm` tends to their sum (Corollary 3.3).
        """
        return self._inner_products.diagonal().real

    def _integrate_norm(
        self, weights: np.ndarray, inverses: np.ndarray, transforms: np.ndarray
    ) -> float:
        """Return (21), from the quadrature `weights`, M⁻¹ and ĝ/k_W at each node."""
        high_frequency_inverse = inverses[-1]
        control = np.sum(high_frequency_inverse * self._inner_products)
        remainder = np.einsum(
            "wi,wij,wj->w", transforms.conj(), inverses - high_frequency_inverse, transforms
        )
        return float((control + weights @ remainder).real)

    @property
    def squared_norm(self) -> float:
        """The squared RKHS norm ‖f‖², by equation (21)."""
        return self._integrate_norm(self._spectrum.weights, self._inverses, self._transforms)

    @cached_property
    def error(self) -> float:
        """The estimated quadrature error of `squared_norm`, which grows with the dimension of W."""

        def compute_norm(spectrum: _SubspaceSpectrum) -> float:
            inverses = self._invert_slice_correlations(spectrum)
            transforms = spectrum.compute_fourier_transform(self.centres, self.coefficients)
            return self._integrate_norm(spectrum.weights, inverses, transforms)

        return self._spectrum.estimate_error(compute_norm, self.squared_norm)

    def __call__(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        """Evaluate f(x, y) by equation (19).

        Args:
            x: Points of W, of shape (k, dim W).
            y: Points of W′, of shape (k, dim W′), or a single point for all of `x`.

        Returns:
            An array of shape (k,), which is complex if the coefficients are.
        """
        spectrum = self._spectrum
        x_rows = check_points(x, self.centres.shape[1])
        y_rows = check_points(y, self.slices.shape[1])
        slice_values = _evaluate_expansions(self._kernel, x_rows, self.centres, self.coefficients)
        slice_amplitudes = np.einsum("wij,wj->iw", self._inverses, self._transforms)

        def decompose_spectra(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the slices' weights at high frequencies, and the amplitudes that remain."""
            squared_distances = cdist(points, self.slices, "sqeuclidean")
            correlations = spectrum.compute_slice_correlations(squared_distances)
            slice_weights = correlations[..., -1] @ self._inverses[-1]
            amplitudes = np.einsum("riw,iw->rw", correlations, slice_amplitudes)
            remainder = amplitudes - slice_weights @ self._transforms.T
            return slice_weights, remainder * spectrum.weights

        shared_spectra = decompose_spectra(y_rows) if len(y_rows) == 1 else None
        y_rows = np.broadcast_to(y_rows, (len(x_rows), y_rows.shape[1]))

        def compute_block(rows: slice) -> np.ndarray:
            slice_weights, remainder = shared_spectra or decompose_spectra(y_rows[rows])
            control = (slice_weights * slice_values[rows]).sum(axis=1)
            # A product of real arrays is faster than a complex one.
            waves = compute_plane_waves(x_rows[rows], spectrum.frequencies)
            sums = (waves @ remainder[..., None].view(float)).view(complex)
            cosine_sums = sums[:, 0, 0]
            sine_sums = sums[:, 1, 0]
            return control + cosine_sums + 1j * sine_sums

        values = map_row_blocks(compute_block, len(x_rows), _NODE_COUNT * len(self.slices))
        return values if np.iscomplexobj(self.coefficients) else values.real
