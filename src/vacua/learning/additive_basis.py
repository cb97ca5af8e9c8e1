"""The explicit basis of an additive model, and the kernel components that correspond to it.

A numeric column has a linear term and a Brownian motion, and a categorical column has random
effects. These are the limits at long length scales of η exp(−Σ s²Δ²) and of η exp(−Σ s|Δ|).
"""

from typing import NamedTuple

import numpy as np
import scipy  # loads each submodule on first use

from vacua.kernels import Component, Gaussian, Term, Warp
from vacua.learning.multi_component import screen_columns
from vacua.learning.sample import TrainingSample

LINEAR, ROUGH, INTERCEPT = range(3)  # the kinds of term

_BASIS_SIZE = 250  # the number of basis functions to aim for, over all columns
_MAX_COLUMNS = 100
_MAX_PIECES = 10  # of a column's Brownian motion
_CATEGORY_COUNT_RANGE = 4, 64  # the most frequent ones of a column have basis functions
_WEIGHT_RATIO = 6.0  # of a component's weight η to the variance of its terms
_MIN_WEIGHT = 0.1


class _Term(NamedTuple):
    """One `kind` of effect of one input `column`, with `size` basis functions."""

    kind: int
    column: int
    size: int


class AdditiveBasis:
    """Basis functions of the columns of `sample`, whose coefficients are independent a priori.

    Attributes:
        kinds: The kind of each term, (terms,).
        term_indices: The term of each basis function, (functions,).
    """

    def __init__(self, sample: TrainingSample) -> None:
        self._column_count = sample.X.shape[1]
        self._categorical_columns = sample.categorical_columns
        columns = np.flatnonzero(sample.numeric_mask & (np.ptp(sample.X, axis=0) > 1e-9))
        if len(columns) > _MAX_COLUMNS:
            columns = np.intersect1d(columns, screen_columns(sample, _MAX_COLUMNS))
        coded_columns = sample.categorical_columns[:_MAX_COLUMNS]
        column_size = _BASIS_SIZE // max(len(columns) + len(coded_columns), 1)
        piece_count = int(np.clip(column_size - 1, 2, _MAX_PIECES))
        self._warp = _build_warp(sample.X, columns, piece_count)
        category_count = int(np.clip(column_size, *_CATEGORY_COUNT_RANGE))
        self._frequent_codes = {
            column: _find_frequent_codes(sample.X[:, column], category_count)
            for column in coded_columns
        }

        terms = [_Term(INTERCEPT, -1, 1)]
        terms += [_Term(ROUGH, j, len(codes)) for j, codes in self._frequent_codes.items()]
        for column, inner_count in zip(columns.tolist(), self._warp.piece_counts - 2, strict=True):
            terms.append(_Term(LINEAR, column, 1))
            if inner_count > 1:
                terms.append(_Term(ROUGH, column, inner_count))
        self.kinds, self._columns, sizes = np.array(terms).T
        self.term_indices = np.repeat(np.arange(len(terms)), sizes)

    def compute_features(self, X: np.ndarray) -> np.ndarray:
        """Return the basis functions at the standardized inputs `X`, as (rows, functions)."""
        blocks = [np.ones((len(X), 1))]
        blocks += [(X[:, [j]] == codes) / 2**0.5 for j, codes in self._frequent_codes.items()]
        warp = self._warp
        for index, column in enumerate(warp.columns):
            inner = slice(1, warp.piece_counts[index])
            levels = warp.values[index, inner]
            warped = np.interp(X[:, [column]], warp.knots[index, inner], levels)
            blocks.append(warped)
            if len(levels) > 2:
                widths = np.diff(levels)
                ramps = (warped - levels[:-1]).clip(0, widths) - (-levels[:-1]).clip(0, widths)
                blocks.append(ramps / np.sqrt(widths))
        return np.hstack(blocks)

    def build_components(
        self, variances: np.ndarray, features: np.ndarray
    ) -> tuple[Component, ...]:
        """Return components with this prior, to first order in the distance.

        Args:
            variances: The prior variance of each term's coefficients, (terms,).
            features: The basis functions at the training rows.
        """
        function_variances = variances * np.bincount(self.term_indices, features.var(axis=0))
        components = []
        for kind, power, name in ((LINEAR, 2, "linear"), (ROUGH, 1, "additive")):
            is_kind = self.kinds == kind
            weight = float(_WEIGHT_RATIO * function_variances[is_kind].sum() + _MIN_WEIGHT)
            scales = np.zeros(self._column_count)
            scales[self._columns[is_kind]] = (variances[is_kind] / (2 * weight)) ** (1 / power)
            component = Component(
                term=Term(Gaussian(), weight, power),
                scales=scales,
                U=np.zeros((0, self._column_count)),
                warp=self._warp if len(self._warp.columns) else None,
                name=name,
                coded=self._categorical_columns,
            )
            components.append(component)
        return tuple(components)


def _find_frequent_codes(codes: np.ndarray, max_count: int) -> np.ndarray:
    values, counts = np.unique(codes, return_counts=True)
    return values[np.argsort(-counts, kind="stable")[:max_count]]


def _build_warp(X: np.ndarray, columns: np.ndarray, piece_count: int) -> Warp:
    """Return the mean of each of the `columns` and its normal scores, flat beyond its range."""
    probabilities = scipy.special.ndtr(np.linspace(-2, 2, piece_count + 1)[1:-1])
    knots = np.full((len(columns), piece_count + 3), np.inf)
    values = np.zeros(knots.shape)
    for index, x in enumerate(np.sort(X[:, columns], axis=0).T):
        inner = np.unique([x[0], *x[(probabilities * len(x)).astype(int)], x[-1]])
        ranks = (x.searchsorted(inner) + x.searchsorted(inner, "right")) / (2 * len(x))
        warped = (inner + scipy.special.ndtri(ranks)) / 2
        knots[index, : len(inner) + 2] = [inner[0] - 1, *inner, inner[-1] + 1]
        values[index, : len(inner) + 2] = [warped[0], *warped, warped[-1]]
    return Warp(columns, knots, values)
