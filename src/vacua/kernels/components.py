"""A kernel component η 𝒦(|φ(x) − φ(x′)|²), where φ is a warp followed by a linear map."""

from dataclasses import dataclass, field

import numpy as np

from vacua.backends import Points
from vacua.backends.terms import FeatureMapArrays, Term
from vacua.kernels.embeddings import CategoryEmbedding
from vacua.kernels.profiles import Gaussian
from vacua.kernels.warps import Warp

# How a column enters the feature map. Compiled code reads the columns in this order.
_CATEGORICAL = 0
_SCALED = 1
_PROJECTED_ONLY = 2
_UNUSED = 3

_EMPTY_WARP = Warp(columns=np.zeros(0, int), knots=np.zeros((0, 2)), values=np.zeros((0, 2)))


@dataclass(frozen=True)
class Component:
    """A term under the metric Σ = diag(scales²) + UᵀU, on columns that may be warped first.

    The metric is stored in factored form, so a wide table never needs a d × d array.

    Attributes:
        term: The profile, weight and distance power.
        scales: The diagonal scales, (d,).
        U: The projection, (rank, d).
        warp: A monotone transform of some columns, applied before the metric.
        name: A label shared by components that were learned from the same initialization.
        coded: Indices of the categorical columns. They do not enter `U`, and two of their values
            differ by 0 or by 1.
        lookup: Embedding vectors for categorical columns, applied before all other transforms.

    Raises:
        ValueError: If `scales` and `U` have different numbers of columns.
    """

    term: Term
    scales: np.ndarray
    U: np.ndarray
    warp: Warp | None = None
    name: str = ""
    coded: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    lookup: CategoryEmbedding | None = None
    feature_map: FeatureMapArrays = field(init=False, repr=False)

    def __post_init__(self) -> None:
        feature_map = self._build_feature_map()
        object.__setattr__(self, "feature_map", feature_map)
        object.__setattr__(self, "term", self.term._replace(codes=feature_map.code_count))

    def _build_feature_map(self) -> FeatureMapArrays:
        """Order the columns by role. Contiguous float64 arrays are shared, not copied."""
        scales = np.ascontiguousarray(self.scales, float)
        U = np.ascontiguousarray(self.U, float)
        if U.shape[1:] != scales.shape:
            raise ValueError(
                "scales and U must have the same columns, with shapes (d,) and (rank, d), "
                f"not {scales.shape} and {U.shape}."
            )

        roles = np.where(U.any(axis=0), _PROJECTED_ONLY, _UNUSED)
        roles[scales != 0] = _SCALED
        roles[self.coded] = np.where(scales[self.coded] != 0, _CATEGORICAL, _UNUSED)
        cumulative_counts = np.bincount(roles, minlength=_UNUSED).cumsum().tolist()
        columns = roles.argsort(kind="stable")[: cumulative_counts[_PROJECTED_ONLY]]

        warp = self.warp or _EMPTY_WARP
        warp_indices = np.full(len(scales), -1)
        warp_indices[warp.columns] = np.arange(len(warp.columns))
        return FeatureMapArrays(
            columns=columns,
            code_count=cumulative_counts[_CATEGORICAL],
            scaled_count=cumulative_counts[_SCALED],
            warp_indices=warp_indices[columns],
            piece_counts=warp.piece_counts,
            warp_values=warp.values,
            scales=scales,
            U=U,
        )

    @property
    def width(self) -> int:
        """The number of features: 2 per categorical column, 1 per scaled column or row of U."""
        return self.feature_map.code_count + self.feature_map.scaled_count + len(self.U)

    @property
    def metric(self) -> np.ndarray:
        """The metric Σ = diag(scales²) + UᵀU as a dense (d, d) array."""
        return np.diag(self.scales**2) + self.U.T @ self.U

    @property
    def reach(self) -> np.ndarray:
        """The column norms √diag(Σ), (d,): the feature distance of a unit step in each column."""
        return np.sqrt(self.scales**2 + (self.U**2).sum(axis=0))


def apply_warp(warp: Warp | None, X: np.ndarray) -> np.ndarray:
    """Return `X`, (n, d), with the columns of `warp` transformed. With no warp, return `X`."""
    if warp is None:
        return X
    d = X.shape[1]
    unit_metric = Component(Term(Gaussian()), scales=np.ones(d), U=np.zeros((0, d)), warp=warp)
    return Points.from_components([unit_metric], X).features[0]
