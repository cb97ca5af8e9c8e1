"""A Gaussian mixture distribution for X, with kernel expectations in closed form."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from scipy.linalg import null_space

from vacua.kernels.spectral import GaussianSum, HypothesisError
from vacua.problem.metrics import factor_metric
from vacua.problem.pairwise import map_row_blocks
from vacua.problem.quadrature import QuadratureRule, build_normal_rule, build_shared_line_rule
from vacua.problem.validation import check_finite_array, check_points, check_weights, resolve_seed

type Seed = int | np.random.Generator | None


class ConditionalComponent(NamedTuple):
    """One mixture component, conditioned on UX = Ux for each of n rows x.

    Attributes:
        probabilities: P(component | Ux), of shape (n,).
        means: The conditional means, of shape (n, d).
        factor: Shape (rank, d). The conditional covariance is factorᵀ factor at every row.
    """

    probabilities: np.ndarray
    means: np.ndarray
    factor: np.ndarray


class NormalMixture:
    """A Gaussian mixture: X ~ N(`means[i]`, `covariances[i]`) with probability `weights[i]`.

    Args:
        means: Shape (components, d), or (components,) on a line.
        covariances: One covariance per component, or one scalar for all. Each is a matrix, a
            diagonal, or a scalar multiple of I. It may be singular, and 0 gives an atom.
        weights: Positive mixture weights of shape (components,), equal by default. They are
            normalized to sum to 1.
    """

    def __init__(
        self, means: ArrayLike, covariances: ArrayLike, weights: ArrayLike | None = None
    ) -> None:
        self.means = check_points(check_finite_array("means", means))
        component_count, self.d = self.means.shape
        if np.iterable(covariances):
            covariance_list = list(covariances)
        else:
            covariance_list = [covariances] * component_count
        if len(covariance_list) != component_count or component_count == 0:
            raise ValueError(
                f"There are {component_count} means and {len(covariance_list)} covariances; "
                "give one of each per component."
            )
        weights = check_weights(weights, component_count)
        if not weights.all():
            raise ValueError(f"Component {np.argmin(weights)} has weight zero; leave it out.")
        self.weights = weights / weights.sum()
        try:
            # X = mean + ξ @ factor, with ξ standard normal.
            self.factors = [factor_metric(covariance, self.d) for covariance in covariance_list]
        except ValueError as error:
            raise ValueError(str(error).replace("sigma", "A covariance")) from None

    def sample(self, n: int, random_state: Seed = 0) -> tuple[np.ndarray, np.ndarray]:
        """Draw independent rows from the mixture.

        Args:
            n: The number of rows.
            random_state: A seed or a generator.

        Returns:
            The rows, of shape (n, d), and the index of each row's component, of shape (n,).
        """
        rng = np.random.default_rng(resolve_seed(random_state))
        labels = rng.choice(len(self.weights), n, p=self.weights)
        X = self.means[labels]
        for component, factor in enumerate(self.factors):
            mask = labels == component
            X[mask] += rng.normal(size=(np.count_nonzero(mask), len(factor))) @ factor
        return X, labels

    def rule(self, count: int, rng: np.random.Generator) -> QuadratureRule:
        """Build a randomized quadrature rule for the mixture.

        On a line, all components with a density share one grid. Otherwise each component has its
        own nodes, and an atom has one node.

        Args:
            count: The approximate total number of nodes.
            rng: The generator that randomizes the nodes.

        Returns:
            The nodes, of shape (m, d), and the probability that each node carries from each
                component, of shape (m, components).
        """
        ranks = np.array([len(factor) for factor in self.factors])
        shares_grid = (ranks == 1) & (self.d == 1)
        mixture_weights = np.diag(self.weights)
        node_blocks = []
        weight_blocks = []
        if shares_grid.any():
            stds = np.array([abs(self.factors[i].item()) for i in np.flatnonzero(shares_grid)])
            rule = build_shared_line_rule(self.means[shares_grid, 0], stds, count, rng)
            node_blocks.append(rule.nodes)
            weight_blocks.append(rule.weights @ mixture_weights[shares_grid])
        nodes_per_component = count // max(int(np.count_nonzero(ranks)), 1)
        for i in np.flatnonzero(~shares_grid):
            rule = build_normal_rule(int(ranks[i]), nodes_per_component, rng)
            node_blocks.append(self.means[i] + rule.nodes @ self.factors[i])
            weight_blocks.append(np.outer(rule.weights, mixture_weights[i]))
        return QuadratureRule(np.vstack(node_blocks), np.vstack(weight_blocks))

    def log_densities(self, X: ArrayLike) -> np.ndarray:
        """Compute log(weight × density) of each component.

        Args:
            X: The rows, of shape (n, d).

        Returns:
            An array of shape (n, components).

        Raises:
            HypothesisError: If a covariance is singular.
        """
        X = check_points(X, self.d)
        peaks = self.peak_densities(np.eye(self.d))
        if not np.isfinite(peaks).all():
            raise HypothesisError("X has no density: a component's covariance is singular.")
        columns = []
        for mean, factor, peak in zip(self.means, self.factors, peaks, strict=True):
            whitened = np.linalg.solve(factor.T, (X - mean).T)
            columns.append(np.log(peak) - (whitened**2).sum(axis=0) / 2)
        return np.column_stack(columns)

    def memberships(self, X: ArrayLike) -> np.ndarray:
        """Return P(component | x) for `X` of shape (n, d), with shape (n, components).

        These responsibilities are a partition of unity that follows the components' scales, as
        `fit_partition` takes it.
        """
        return special.softmax(self.log_densities(X), axis=1)

    def conditionals(self, U: np.ndarray, X: np.ndarray) -> list[ConditionalComponent]:
        """Condition the mixture on UX = Ux, for each row x.

        Args:
            U: A linear map of shape (k, d), where k may be 0.
            X: The rows x, of shape (n, d).

        Returns:
            For each component, the tuple (probabilities, means, factor), with shapes (n,), (n, d)
                and (rank, d). The conditional covariance is factorᵀ factor.

        Raises:
            HypothesisError: If UX has no density in some component.
        """
        if len(U) == 0:
            return [
                ConditionalComponent(np.full(len(X), weight), np.tile(mean, (len(X), 1)), factor)
                for weight, mean, factor in zip(self.weights, self.means, self.factors, strict=True)
            ]
        if not np.isfinite(self.peak_densities(U)).all():
            raise HypothesisError("Conditioning needs UX to have a density in every component.")
        projected_covariances = [U @ factor.T @ factor @ U.T for factor in self.factors]
        projected = NormalMixture(self.means @ U.T, projected_covariances, self.weights)
        memberships = projected.memberships(X @ U.T)

        components = []
        for probabilities, mean, factor in zip(
            memberships.T, self.means, self.factors, strict=True
        ):
            projected_factor = U @ factor.T
            means = mean + (X - mean) @ U.T @ np.linalg.pinv(projected_factor).T @ factor
            residual_factor = null_space(projected_factor).T @ factor
            components.append(ConditionalComponent(probabilities, means, residual_factor))
        return components

    def peak_densities(self, directions: np.ndarray) -> np.ndarray:
        """Compute each component's weight times the maximum density of `directions @ X`.

        Args:
            directions: A matrix of shape (k, d).

        Returns:
            An array of shape (components,), which is infinite where the projection of a
                component has no density.
        """
        peaks = np.full(len(self.weights), np.inf)
        for i, factor in enumerate(self.factors):
            stds = np.linalg.svd(factor @ directions.T, compute_uv=False)
            if len(stds) == len(directions) and stds[-1] > 1e-14 * np.abs(factor).max():
                peaks[i] = self.weights[i] / np.prod(np.sqrt(2 * np.pi) * stds)
        return peaks

    def kernel_mean(self, kernel: GaussianSum, U: np.ndarray, X: np.ndarray) -> np.ndarray:
        """Compute the kernel mean embedding m(x) = E 𝒦(|U(x − X′)|²), for X′ from the mixture.

        Args:
            kernel: The profile 𝒦, as `gaussian_sum` returns it.
            U: A linear map of shape (k, d).
            X: The rows x, of shape (n, d).

        Returns:
            An array of shape (n,).
        """
        component_means = [
            _ConvolvedKernel(kernel, U, factor).compute_values(X - mean)
            for mean, factor in zip(self.means, self.factors, strict=True)
        ]
        return self.weights @ component_means

    def kernel_mean_gradient(
        self, kernel: GaussianSum, U: np.ndarray, X: np.ndarray, loads: np.ndarray
    ) -> np.ndarray:
        """Differentiate `loads @ kernel_mean(kernel, U, X)` with respect to Σ = UᵀU.

        Args:
            kernel: The profile 𝒦, as `gaussian_sum` returns it.
            U: A linear map of shape (k, d).
            X: The rows x, of shape (n, d).
            loads: The coefficient of each row, of shape (n,).

        Returns:
            A matrix of shape (d, d).
        """
        component_gradients = [
            _ConvolvedKernel(kernel, U, factor).compute_gradient(X - mean, weight * loads)
            for weight, mean, factor in zip(self.weights, self.means, self.factors, strict=True)
        ]
        return np.sum(component_gradients, axis=0)

    def pair_means(self, kernel: GaussianSum, U: np.ndarray) -> np.ndarray:
        """Compute E[χ_i χ′_j 𝒦(|U(X − X′)|²)], which extends Example 6.5 to a mixture.

        χ_i is the indicator of component i, and a prime marks an independent copy.

        Args:
            kernel: The profile 𝒦, as `gaussian_sum` returns it.
            U: A linear map of shape (k, d).

        Returns:
            A matrix of shape (components, components).
        """
        expectations = np.outer(self.weights, self.weights)
        for i, j in itertools.product(range(len(self.weights)), repeat=2):
            # X − X′ is normal, and its covariance is the sum of the two components'.
            difference_factor = np.vstack([self.factors[i], self.factors[j]])
            difference_mean = self.means[[i]] - self.means[j]
            convolved = _ConvolvedKernel(kernel, U, difference_factor)
            expectations[i, j] *= convolved.compute_values(difference_mean)[0]
        return expectations


class _ConvolvedKernel:
    """The function δ ↦ E 𝒦(|U(δ − ξ @ factor)|²), for a standard normal vector ξ.

    Let e be the variances of U(ξ @ factor) along its principal axes, and z = Uδ in those axes.
    The Gaussian term of 𝒦 with rate t contributes Π (1 + 2te)^(−½) exp(−t z² / (1 + 2te)).
    """

    def __init__(self, kernel: GaussianSum, U: np.ndarray, factor: np.ndarray) -> None:
        principal_axes, stds, rotation = np.linalg.svd(U @ factor.T)
        self.kernel = kernel
        self.U = principal_axes.T @ U
        self.factor = rotation @ factor
        variances = np.zeros(max(len(U), len(factor)))
        variances[: len(stds)] = stds**2
        # 1 / (1 + 2te), with shape (Gaussian terms, axes).
        self.shrinkage = 1 / (1 + 2 * kernel.rates[:, None] * variances)

    def _compute_terms(self, offsets: np.ndarray) -> np.ndarray:
        """Return each Gaussian term's contribution at n `offsets` δ, with shape (n, terms)."""
        squared_coordinates = (offsets @ self.U.T) ** 2
        exponents = squared_coordinates @ self.shrinkage[:, : len(self.U)].T * self.kernel.rates
        log_normalizers = np.log(self.shrinkage).sum(axis=1) / 2
        return self.kernel.weights * np.exp(log_normalizers - exponents)

    def compute_values(self, offsets: np.ndarray) -> np.ndarray:
        """Return the function at `offsets` δ of shape (n, d), with shape (n,)."""

        def compute_block(rows: slice) -> np.ndarray:
            return self._compute_terms(offsets[rows]).sum(axis=1)

        return map_row_blocks(compute_block, len(offsets), len(self.kernel.rates))

    def compute_gradient(self, offsets: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
        """Return the (d, d) derivative in Σ of `coefficients @ compute_values(offsets)`.

        The term with rate t contributes −t times the second moment of δ − ξ @ factor under the
        distribution of ξ that the term tilts exponentially.
        """
        factor = self.factor
        rates = self.kernel.rates
        rank, d = factor.shape
        shrinkage = self.shrinkage[:, :rank]
        # δ is split into coordinates in the component's support and an orthogonal remainder,
        # which avoids cancellation when Σ is large.
        coordinates = offsets @ np.linalg.pinv(factor)
        orthogonal = offsets - coordinates @ factor if rank < d else np.zeros_like(offsets)
        cross_terms = orthogonal @ self.U.T @ (self.U @ factor.T)

        def compute_block(rows: slice) -> np.ndarray:
            term_weights = -rates * coefficients[rows, None] * self._compute_terms(offsets[rows])
            shifts = 2 * rates[:, None] * cross_terms[rows, None]
            tilted_coordinates = (coordinates[rows, None] - shifts) * shrinkage
            tilted_means = orthogonal[rows, None] + tilted_coordinates @ factor
            tilted_means = tilted_means.reshape(term_weights.size, -1)
            mean_part = tilted_means.T * term_weights.ravel() @ tilted_means
            covariance_part = factor.T * (term_weights.sum(axis=0) @ shrinkage) @ factor
            return (mean_part + covariance_part)[None]

        return map_row_blocks(compute_block, len(offsets), len(rates) * d).sum(axis=0)
