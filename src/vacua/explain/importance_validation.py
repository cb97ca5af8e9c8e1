"""Validation of feature importances on held-out rows.

Where a few rows have much larger errors than the others, as next to a discontinuity, a kernel may
learn to vary along irrelevant columns. Those then change the prediction as much as a weak relevant
column would. Only the relevant column's effect also lowers the held-out error.
"""

from typing import NamedTuple

import numpy as np

from vacua import backends
from vacua.ensemble.ensemble import Ensemble
from vacua.ensemble.member import select_variance_members
from vacua.ensemble.out_of_fold import predict_out_of_fold
from vacua.learning import config

_DRAW_COUNT = 4  # replacement values for each row and column; even, as they are split in halves


class ResampledResiduals(NamedTuple):
    """The residual of each training row when its fold is left out of the solves.

    Attributes:
        original: At the rows as they are, of shape (rows, targets).
        resampled: With one column replaced by a random row's value, of shape
            (columns, draws, rows, targets).
    """

    original: np.ndarray
    resampled: np.ndarray


def compute_resampled_residuals(ensemble: Ensemble, columns: np.ndarray) -> ResampledResiduals:
    """Return the out-of-fold residuals of `ensemble`, with each of the input `columns` resampled.

    Each fold is predicted by the members that were trained without it, or else by those of another
    fold, taken in rotation.
    """
    dataset = ensemble.dataset
    row_count = len(dataset.X)
    column_masks = dataset.sample.source_columns == columns[:, None]
    donor_rows = np.random.default_rng(0).integers(row_count, size=(_DRAW_COUNT, row_count))
    all_members = select_variance_members(ensemble.members)  # whose residuals have one unit
    member_folds = sorted({member.fold for member in all_members})
    residuals = np.zeros((1 + len(columns) * _DRAW_COUNT, *dataset.y.shape))

    def accumulate_fold(fold: int) -> None:
        train_rows, test_rows = dataset.split_fold(fold)
        member_fold = member_folds[fold % len(member_folds)]
        members = [member for member in all_members if member.fold == member_fold]
        total_weight = sum(member.weight for member in members)
        for member in members:
            X = member.sample.X
            variants = [X[test_rows]]
            for mask in column_masks:
                for donors in donor_rows:
                    variants.append(np.where(mask, X[donors[test_rows]], X[test_rows]))
            detrended = member.hyperparameters.replace_kernel(trend=None)  # as `member.sample` is
            queries = np.vstack(variants)
            predictions = predict_out_of_fold(detrended, member.sample[train_rows], queries)
            predictions = predictions.reshape(len(variants), len(test_rows), -1)
            member_residuals = member.sample.y[test_rows] - predictions
            residuals[:, test_rows] += member.weight / total_weight * member_residuals

    backends.parallel_map(accumulate_fold, np.unique(dataset.folds))
    resampled = residuals[1:].reshape(len(columns), _DRAW_COUNT, *dataset.y.shape)
    return ResampledResiduals(residuals[0], resampled)


def compute_validated_fractions(ensemble: Ensemble, columns: np.ndarray) -> np.ndarray:
    """Return the fraction of each input column's effect that held-out rows confirm.

    An effect lowers the error if the target regresses on it with a slope above ½. Two independent
    estimates of the effect keep their sampling noise out of that slope, and a normal prior with
    mean 1 and standard deviation 1 stabilizes it on few rows.

    Args:
        ensemble: The fitted ensemble, with one target group.
        columns: The indices of the input columns to validate.

    Returns:
        Shape (columns,), between 0 and 1.
    """
    dataset = ensemble.dataset
    weights = select_variance_members(ensemble.members)[0].sample.weights
    residuals, resampled = compute_resampled_residuals(ensemble, columns)
    halves = resampled.reshape(len(columns), 2, -1, *residuals.shape)
    first_effects, second_effects = (halves.mean(axis=2) - residuals).swapaxes(0, 1)

    squared_norms = ((first_effects * second_effects).sum(axis=2) @ weights).clip(0)
    mean_effects = (first_effects + second_effects) / 2
    cross_products = (mean_effects * residuals).sum(axis=2) * weights  # (columns, rows)
    variances = np.array(
        [(np.bincount(dataset.unit_ids, products) ** 2).sum() for products in cross_products]
    )
    denominators = squared_norms**2 + variances + 1e-300
    regression_slopes = 1 + cross_products.sum(axis=1) * squared_norms / denominators
    return np.interp(regression_slopes, config.IMPORTANCE_VALIDATION_SLOPE_RANGE, [0, 1])
