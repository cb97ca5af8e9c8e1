"""What a backend needs to know about a kernel.

The package `kernels` lies above this one. Its classes match these protocols structurally.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np


class ClosedFormLike(Protocol):
    """A function (c₀/s + c₁ + c₂s + c₃s² + c₄s³) exp(−rate · s) of a squared distance r."""

    @property
    def uses_sqrt(self) -> bool:
        """Whether s is √r, and not r."""

    @property
    def rate(self) -> float:
        """The rate of the exponential decay."""

    @property
    def coefficients(self) -> tuple[float, ...]:
        """c₀ to c₄."""


class ProfileLike(Protocol):
    """A radial profile 𝒦(r) with 𝒦(0) = 1, such as a `vacua.kernels.Profile`."""

    def __call__(self, r: np.ndarray, order: int = 0) -> np.ndarray:
        """Return the derivative of this `order` at each entry of `r`."""

    def closed_form(self, order: int) -> ClosedFormLike | None:
        """Return the derivative of this `order` in closed form, or None if it needs a table."""


class Term(NamedTuple):
    """weight · 𝒦(r) on features z, with r = Σ_k |z_k − z′_k|^power.

    Attributes:
        profile: The `Profile` 𝒦.
        weight: The term's value at r = 0.
        power: 2 or 1.
        codes: The number of leading features that are category codes, which are only compared for
            equality. Each of the next `codes` features is the difference that one code contributes
            where it is unequal, and is the same for all points.
    """

    # `ProfileLike` would hide the other methods of a `Profile` from the layers above.
    profile: Any
    weight: float = 1.0
    power: int = 2
    codes: int = 0


class FeatureMapArrays(NamedTuple):
    """A component's feature map, in the form that compiled code reads.

    Attributes:
        columns: The input columns that the map reads: codes, then scaled columns, then the others.
        code_count: The number of leading `columns` that hold category codes.
        scaled_count: The number of leading `columns` that have a nonzero scale, codes included.
        warp_indices: For each of `columns`, its row in `piece_counts` and `warp_values`, or −1.
        piece_counts: The number of linear pieces of each warped column.
        warp_values: (warped columns, knots), the warp's value at each knot.
        scales: (d,).
        U: (rank, d).
    """

    columns: Any
    code_count: Any
    scaled_count: Any
    warp_indices: Any
    piece_counts: Any
    warp_values: Any
    scales: Any
    U: Any


class WarpLike(Protocol):
    """Piecewise linear transforms of some columns, such as a `vacua.kernels.Warp`."""

    @property
    def columns(self) -> np.ndarray:
        """The indices of the warped columns."""

    @property
    def knots(self) -> np.ndarray:
        """(warped columns, knots), increasing in each row and padded with inf."""

    @property
    def values(self) -> np.ndarray:
        """The transformed value at each knot."""

    @property
    def piece_counts(self) -> np.ndarray:
        """The number of linear pieces of each warped column."""

    def piece_of(self, positions: np.ndarray, /) -> np.ndarray:
        """Return the piece that contains each of the fractional knot `positions`."""


class LookupLike(Protocol):
    """Replaces category codes by learned vectors."""

    def __call__(self, X: np.ndarray, /) -> np.ndarray:
        """Return a copy of `X`, (n, d), with the vectors filled in."""


class ComponentLike(Protocol):
    """A term with its feature map, such as a `vacua.kernels.Component`."""

    @property
    def term(self) -> Term:
        """The profile, weight and power."""

    @property
    def feature_map(self) -> FeatureMapArrays:
        """The map from input columns to features."""

    @property
    def width(self) -> int:
        """The number of features."""

    @property
    def warp(self) -> WarpLike | None:
        """The transform that precedes the linear map."""

    @property
    def lookup(self) -> LookupLike | None:
        """The category vectors, which are filled in before the warp."""
