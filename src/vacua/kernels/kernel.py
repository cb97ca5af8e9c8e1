"""The kernel k(x, x′) = Σ_c η_c 𝒦_c(|φ_c(x) − φ_c(x′)|²)."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from vacua import backends
from vacua.backends import Points
from vacua.backends.terms import Term
from vacua.kernels.components import Component
from vacua.kernels.embeddings import CategoryEmbedding
from vacua.kernels.profiles import Gaussian
from vacua.kernels.trends import Trend


@dataclass(frozen=True)
class Kernel:
    """A sum of components, with an optional random intercept and an optional trend.

    Attributes:
        components: The components, which model the target minus the trend.
        jitter: The fraction of k(x, x) that every solve adds to the diagonal, for stability.
        group_weight: The variance of the random intercept that the rows of a group share.
        trend: The prior mean along time columns, in a model from a file of format 2.
    """

    components: tuple[Component, ...]
    jitter: float = 0.0
    group_weight: float = 0.0
    trend: Trend | None = None

    @classmethod
    def constant(cls, columns: int) -> Self:
        """Return the kernel of rank 0 on this many `columns`, which predicts the mean."""
        term = Term(Gaussian(), weight=1e-6)
        return cls((Component(term, scales=np.zeros(columns), U=np.zeros((0, columns))),))

    @property
    def variance(self) -> float:
        """The prior variance k(x, x), including that of the random intercept."""
        return sum(component.term.weight for component in self.components) + self.group_weight

    @property
    def jitter_variance(self) -> float:
        """The variance that every solve adds to the diagonal of the Gram matrix."""
        return self.jitter * self.variance

    @property
    def used(self) -> np.ndarray:
        """A boolean mask, (d,), of the columns on which a component or the trend depends."""
        is_used = np.max([component.reach for component in self.components], axis=0) > 0
        if self.trend:
            is_used[self.trend.used_columns] = True
        return is_used

    def mean(self, X: np.ndarray) -> np.ndarray | float:
        """Return the prior mean at the rows of `X`, (n, d): the trend, (n, targets), or 0."""
        return self.trend(X) if self.trend else 0.0

    def replace_lookup(self, lookup: CategoryEmbedding | None) -> Self:
        """Return a copy whose components all use `lookup`, or this kernel if that is None."""
        if lookup is None:
            return self
        components = tuple(replace(component, lookup=lookup) for component in self.components)
        return replace(self, components=components)

    def transform_inputs(
        self, X: np.ndarray, dtype: DTypeLike = np.float64, groups: np.ndarray | None = None
    ) -> Points:
        """Return the features φ(x) of the rows of `X` (rows, columns), stored as `dtype`.

        With `groups`, an index for each row, the points also have the random intercept's term.
        """
        points = Points.from_components(self.components, X, dtype)
        if groups is None or not self.group_weight:
            return points
        intercept = make_group_component(self.group_weight)
        group_points = Points.from_components([intercept], groups[:, None], dtype)
        terms = points.terms + group_points.terms
        return Points(terms, points.features + group_points.features, dtype)

    def compute_gram(self, points: Points, other_points: Points | None = None) -> np.ndarray:
        """Return k between `points` and `other_points` (by default the same), without jitter."""
        return backends.compute_gram(points, other_points)

    def compute_gradient(self, X: np.ndarray, feature_gradients: list[np.ndarray]) -> np.ndarray:
        """Return the gradient in the inputs `X` (rows, columns), by the chain rule through φ.

        `feature_gradients` holds the backend's gradient (rows, features) for each component, which
        leaves out the factor that the term's power contributes.
        """
        gradient = np.zeros(X.shape)
        for component, feature_gradient in zip(self.components, feature_gradients, strict=True):
            scaled_gradient = component.term.power * feature_gradient
            gradient += backends.backpropagate_to_inputs(component, X, scaled_gradient)
        return gradient


def make_group_component(weight: float) -> Component:
    """Return a component on one column of group indices: `weight` within a group, else 0."""
    return Component(
        term=Term(Gaussian(), weight),
        scales=np.full(1, 32.0),  # Between groups, exp(−32²) underflows to 0.
        U=np.zeros((0, 1)),
        coded=np.zeros(1, int),
    )
