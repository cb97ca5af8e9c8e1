"""Matrix factorization for two categorical columns whose effects multiply, as users and items.

For the categories u and v, y ≈ a_u + b_v + p_u·q_v, fitted by alternating ridge regressions.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from vacua.preprocessing.shrinkage import compute_shrunken_means
from vacua.preprocessing.splits import split_last_fold

_MIN_CATEGORIES = 20
_MIN_ROWS_PER_CATEGORY = 4
_MAX_CANDIDATE_COLUMNS = 3
_RANKS = (1, 2, 3, 5, 8)
_RIDGES = (2.0, 0.7, 6.0)
_SWEEP_COUNT = 8
_POWER_ITERATIONS = 12
# A factorization must lower the validation error by this fraction, and by so many standard errors.
_MIN_RELATIVE_GAIN = 0.05
_MIN_STANDARD_ERRORS = 3


class _PairStatistics(NamedTuple):
    """The total count and the weighted sum of y for each pair of codes.

    The rows are the codes of the side that is being solved for.
    """

    counts: sparse.coo_array | sparse.csr_array
    sums: sparse.coo_array | sparse.csr_array


@dataclass(frozen=True)
class Factorization:
    """The main effects and the factors of two columns, which are called sides 0 and 1.

    The methods take `codes` of shape (rows, all columns), and y and `counts` of shape (rows,).

    Attributes:
        columns: The indices of the two columns.
        tables: For each side, an array (codes, 1 + rank): the main effect, and then the factors.
        ridge: The ridge penalty on each row of a table.
    """

    columns: tuple[int, int]
    tables: list[np.ndarray]
    ridge: float

    @classmethod
    def from_singular_vectors(
        cls,
        columns: tuple[int, int],
        code_counts: list[int],
        codes: np.ndarray,
        y: np.ndarray,
        rank: int,
    ) -> Self:
        """Initialize from the main effects on y and `rank` singular vectors of their residuals.

        `code_counts[j]` is the number of codes in column j of `codes`.
        """
        unit_counts = np.ones(len(y))
        main_effects = []
        residuals = y
        for j in columns:
            effects = compute_shrunken_means(codes[:, j], code_counts[j], residuals, unit_counts)
            main_effects.append(effects)
            residuals = residuals - effects[codes[:, j]]
        left, right = columns
        matrix = sparse.csr_array(
            (residuals, (codes[:, left], codes[:, right])), (code_counts[left], code_counts[right])
        )
        right_vectors = np.random.default_rng(0).normal(size=(code_counts[right], rank))
        if rank:
            transposed = matrix.T
            for _ in range(_POWER_ITERATIONS):
                right_vectors = np.linalg.qr(transposed @ (matrix @ right_vectors))[0]
        left_factors = np.zeros((code_counts[left], rank))
        right_factors = right_vectors * len(right_vectors) ** 0.5 / 2
        tables = [
            np.column_stack([main_effects[0], left_factors]),
            np.column_stack([main_effects[1], right_factors]),
        ]
        return cls(columns, tables, _RIDGES[0])

    def predict(self, codes: np.ndarray) -> np.ndarray:
        """Return the prediction (rows,) for each row of `codes`."""
        left = self.tables[0][codes[:, self.columns[0]]]
        right = self.tables[1][codes[:, self.columns[1]]]
        return left[:, 0] + right[:, 0] + np.vecdot(left[:, 1:], right[:, 1:])

    def fit_table(
        self, side: int, codes: np.ndarray, y: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Return the table of `side` fitted to `codes`, y and `counts`, with the other fixed."""
        return self._solve_side(side, self._compute_side_statistics(side, codes, y, counts))

    def refit_tables(self, codes: np.ndarray, y: np.ndarray, counts: np.ndarray) -> Self:
        """Return both tables fitted to `codes`, y and `counts`.

        The fit starts from the current tables, so that the factors keep their orientation.
        """
        return self.run_sweeps(self.compute_statistics(codes, y, counts))

    def compute_statistics(
        self, codes: np.ndarray, y: np.ndarray, counts: np.ndarray
    ) -> list[_PairStatistics]:
        """Return each side's sufficient statistics of `codes`, y and `counts`, for `run_sweeps`."""
        sides = [self._compute_side_statistics(side, codes, y, counts) for side in (0, 1)]
        return [_PairStatistics(side.counts.tocsr(), side.sums.tocsr()) for side in sides]

    def run_sweeps(self, statistics: list[_PairStatistics]) -> Self:
        """Return the factorization after alternating ridge regressions on the `statistics`."""
        result = replace(self, tables=list(self.tables))
        for _ in range(_SWEEP_COUNT):
            for side in (0, 1):
                result.tables[side] = result._solve_side(side, statistics[side])
        return result

    def _compute_side_statistics(
        self, side: int, codes: np.ndarray, y: np.ndarray, counts: np.ndarray
    ) -> _PairStatistics:
        coordinates = codes[:, self.columns[side]], codes[:, self.columns[1 - side]]
        shape = len(self.tables[side]), len(self.tables[1 - side])
        return _PairStatistics(
            counts=sparse.coo_array((counts, coordinates), shape),
            sums=sparse.coo_array((counts * y, coordinates), shape),
        )

    def _solve_side(self, side: int, statistics: _PairStatistics) -> np.ndarray:
        """Return the table of `side` from each code's normal equations."""
        other_table = self.tables[1 - side]
        width = other_table.shape[1]
        # The regressors are 1 and the other side's factors. The last row moves the other side's
        # main effect to the right-hand side, which is the last column of each system.
        terms = np.vstack([other_table.T, -other_table[:, 0]])
        terms[0] = 1
        regressors = terms[:-1]
        products = (regressors[:, None] * terms).reshape(-1, len(other_table))
        systems = np.ascontiguousarray((statistics.counts @ products.T).T)
        systems = systems.reshape(width, width + 1, -1)
        systems[:, -1] += (statistics.sums @ regressors.T).T
        systems[range(width), range(width)] += self.ridge
        return _solve_augmented_systems(systems).T


def _solve_augmented_systems(systems: np.ndarray) -> np.ndarray:
    """Solve each positive definite augmented system systems[:, :, i] by Gauss–Jordan, in place.

    For thousands of tiny systems this is several times as fast as a call to LAPACK for each.
    """
    for k in range(len(systems)):
        pivot_row = systems[k, k + 1 :] / systems[k, k]
        systems[:, k + 1 :] -= systems[:, k, None] * pivot_row
        systems[k, k + 1 :] = pivot_row
    return systems[:, -1]


class _Candidate(NamedTuple):
    """A factorization, and its weighted squared error at each validation row."""

    factorization: Factorization
    errors: np.ndarray


def find_factorization(
    codes: np.ndarray, code_counts: list[int], y: np.ndarray, counts: np.ndarray
) -> Factorization | None:
    """Find the pair of columns whose factorization best predicts the last fifth of the rows.

    Args:
        codes: The category codes (rows, columns). Column j has codes in range(code_counts[j]).
        code_counts: The number of codes of each column.
        y: The target (rows,).
        counts: The weight (rows,) of each row.

    Returns:
        The factorization as fitted to the other rows, or None if no pair predicts significantly
        better than its main effects.
    """
    category_counts = np.array([np.count_nonzero(np.bincount(column)) for column in codes.T], int)
    candidate_columns = [
        j
        for j in np.argsort(-category_counts).tolist()
        if _MIN_CATEGORIES <= category_counts[j] <= len(y) / _MIN_ROWS_PER_CATEGORY
    ]
    best_factorization = None
    best_gain = _MIN_RELATIVE_GAIN
    for columns in combinations(candidate_columns[:_MAX_CANDIDATE_COLUMNS], 2):
        baseline, candidate = _select_rank(columns, code_counts, codes, y, counts)
        gains = (baseline.errors - candidate.errors) / (baseline.errors.sum() + 1e-300)
        significance_threshold = _MIN_STANDARD_ERRORS * gains.std() * len(gains) ** 0.5
        if gains.sum() > max(best_gain, significance_threshold):
            best_factorization = candidate.factorization
            best_gain = gains.sum()
    return best_factorization


def _select_rank(
    columns: tuple[int, int],
    code_counts: list[int],
    codes: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
) -> tuple[_Candidate, _Candidate]:
    """Return the fit of rank 0, and the last fit whose higher rank lowered the validation error."""
    training, validation = split_last_fold(len(y), round_up=True)

    def initialize_rank(rank: int) -> Factorization:
        return Factorization.from_singular_vectors(
            columns, code_counts, codes[training], y[training], rank
        )

    main_effects = initialize_rank(0)
    statistics = main_effects.compute_statistics(codes[training], y[training], counts[training])

    def fit_candidate(initial: Factorization, ridge: float) -> _Candidate:
        factorization = replace(initial, ridge=ridge).run_sweeps(statistics)
        residuals = y[validation] - factorization.predict(codes[validation])
        return _Candidate(factorization, counts[validation] * residuals**2)

    baseline = fit_candidate(main_effects, _RIDGES[0])
    selected = baseline
    for rank in _RANKS:
        initial = initialize_rank(rank)
        candidates = [fit_candidate(initial, ridge) for ridge in _RIDGES]
        best = min(candidates, key=lambda candidate: candidate.errors.sum())
        if best.errors.sum() > (1 - _MIN_RELATIVE_GAIN / 2) * selected.errors.sum():
            break
        selected = best
    return baseline, selected
