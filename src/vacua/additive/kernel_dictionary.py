"""Multiple kernel learning on a table, with one kernel per group of columns and profile."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from vacua import backends
from vacua.additive.multiple_kernels import (
    ImplicitGrams,
    solve_kernel_weights,
    validate_norm_order,
)
from vacua.additive.weight_optimization import WeightedKernelFit, optimize_weights
from vacua.backends import Points
from vacua.kernels import Component, Kernel, Profile, Term
from vacua.learning.budget import Budget
from vacua.learning.sample import TrainingContext, TrainingSample
from vacua.likelihoods import GaussianLikelihood
from vacua.solvers import Hyperparameters

# The limits on the rows, and on the entries of all Gram matrices together, for selecting λ and the
# scales from stored matrices, and then for optimizing the weights without storing them.
MAX_STORED_ROWS = 1500
_MAX_STORED_ENTRIES = 2**26
_MAX_IMPLICIT_ROWS = 8000
_MAX_IMPLICIT_ENTRIES = 2**32


@dataclass(frozen=True)
class DictionaryWeights:
    """The optimal weights of a `KernelDictionary`.

    Attributes:
        eta: The weight of each kernel, with unit p-norm.
        scales: The factor by which each kernel is multiplied before it is weighted.
        noise_variance: The ridge of a row of weight 1.
        objective: J on the rows that were used.
        duality_gap: The bound on how far `objective` is above its minimum.
    """

    eta: np.ndarray
    scales: np.ndarray
    noise_variance: float
    objective: float
    duality_gap: float


@dataclass(frozen=True)
class DictionaryKernel(Kernel):
    """A weighted sum of a dictionary's kernels, which retains the `weights` of all of them."""

    weights: DictionaryWeights = field(kw_only=True)


def _replace_weight(component: Component, weight: float) -> Component:
    return replace(component, term=component.term._replace(weight=float(weight)))


@dataclass(frozen=True)
class KernelDictionary:
    """Fixed kernels whose weights are to be learned.

    Attributes:
        components: The m kernels, each with weight 1.
        p: The order of the norm that constrains the weights.
        lam: The paper's λ, or None to select it and to scale each kernel by its complexity.
    """

    components: tuple[Component, ...]
    p: float
    lam: float | None

    @classmethod
    def from_column_groups(
        cls,
        specifications: Sequence[tuple[list[int], Profile]],
        source_columns: np.ndarray,
        p: float,
        lam: float | None,
    ) -> Self:
        """Build the kernels 𝒦(r), where r is the mean squared difference over a column group.

        Args:
            specifications: The indices of the table columns and the profile 𝒦 of each kernel.
            source_columns: The table column of each kernel input.
            p: As in the attributes.
            lam: As in the attributes.

        Raises:
            ValueError: If `p` or the number of kernels is out of range.
        """
        p = validate_norm_order(p, len(specifications))
        no_directions = np.zeros((0, len(source_columns)))
        components = []
        for columns, profile in specifications:
            is_used = np.isin(source_columns, columns)
            used_column_count = len(np.unique(source_columns[is_used]))
            scales = is_used / np.sqrt(max(used_column_count, 1))
            components.append(Component(Term(profile), scales, no_directions))
        return cls(tuple(components), p, lam)

    def learn_kernel(self, context: TrainingContext) -> Hyperparameters:
        """Return the `DictionaryKernel` and the noise that are optimal on `context.sample`."""
        weights = self.fit_weights(context.sample, context.budget)
        components = tuple(
            _replace_weight(component, weight)
            for component, weight in zip(self.components, weights.eta * weights.scales, strict=True)
            if weight
        )
        if self.lam:
            kernel = DictionaryKernel(components, weights=weights)
            return Hyperparameters(kernel, GaussianLikelihood(self.lam * context.total_weight))
        kernel = DictionaryKernel(components, jitter=context.min_jitter, weights=weights)
        return Hyperparameters(kernel, GaussianLikelihood(weights.noise_variance))

    def fit_weights(self, sample: TrainingSample, budget: Budget) -> DictionaryWeights:
        """Return the optimal weights on the leading rows of `sample`, with progress to `budget`.

        λ and the scales come from the rows whose Gram matrices fit in memory. The weights are then
        optimized again on more rows, if there are any.
        """
        rows = self._limit_rows(sample, MAX_STORED_ROWS, _MAX_STORED_ENTRIES)
        budget.report_progress(0)
        stack = np.empty((len(self.components), len(rows), len(rows)))
        for i, component in enumerate(self.components):
            stack[i] = backends.compute_gram(Points.from_components([component], rows.X))
        fit, scales = solve_kernel_weights(
            stack, rows.y, rows.weights, self.p, self.lam, self.lam is None, rows.groups
        )

        more_rows = self._limit_rows(sample, _MAX_IMPLICIT_ROWS, _MAX_IMPLICIT_ENTRIES)
        if len(more_rows) > len(rows):
            budget.report_progress(0.5)
            rows = more_rows
            fit = self._refit_implicitly(fit, scales, rows)

        noise_variance = fit.ridge[0] * rows.weights[0]
        half_lam = noise_variance / rows.weights.sum() / 2
        return DictionaryWeights(
            eta=fit.eta,
            scales=scales,
            noise_variance=noise_variance,
            objective=half_lam * fit.value,
            duality_gap=half_lam * fit.gap,
        )

    def _limit_rows(
        self, sample: TrainingSample, max_rows: int, max_entries: int
    ) -> TrainingSample:
        """Return the leading rows of `sample`, within the limits on rows and on Gram entries."""
        return sample[: min(max_rows, int((max_entries / len(self.components)) ** 0.5))]

    def _refit_implicitly(
        self, start: WeightedKernelFit, scales: np.ndarray, rows: TrainingSample
    ) -> WeightedKernelFit:
        """Optimize the weights on `rows`, whose leading rows are those of the fit `start`."""
        scaled_components = map(_replace_weight, self.components, scales, strict=True)
        kernels = ImplicitGrams(
            [Points.from_components([component], rows.X) for component in scaled_components]
        )
        if self.lam:
            noise_variance = self.lam * rows.weights.sum()
        else:
            noise_variance = start.ridge[0] * rows.weights[0]
        ridge = noise_variance / rows.weights
        return optimize_weights(WeightedKernelFit(kernels, rows.y, ridge, self.p, start.eta))
