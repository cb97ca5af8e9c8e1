"""The level of the means under the log link.

exp of the most probable f is below the mean of exp(f), by much where a kernel interpolates noise or
a new group's intercept is unknown. Held-out rows measure that factor.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vacua.ensemble.member import FoldResult

_PRIOR_STD = 0.2  # of the log factor
_SHRINKAGE_THRESHOLD = 1.5  # in standard errors: a smaller log factor is set to 0


def calibrate_means(results: Sequence[FoldResult]) -> Sequence[FoldResult]:
    """Return the members of one family with the factor that minimizes their held-out deviance."""
    first_member = results[0].member
    dataset, likelihood = first_member.dataset, first_member.likelihood
    if not likelihood.has_log_link:
        return results
    scaler = dataset.target_scaler
    rows = np.concatenate([result.held_out_rows for result in results])
    means = scaler.inverse_transform(np.vstack([result.scores for result in results]))
    means = np.maximum(means, 1e-12 * scaler.center)
    curvatures = likelihood.compute_working_response(means, np.log(means)).curvatures
    fractions = dataset.weights[rows] * curvatures / (dataset.weights[rows] @ curvatures)
    ratios = (dataset.y[rows] / means)[:, 0]
    factor = fractions @ ratios
    if factor <= 0:
        return results
    unit_errors = np.bincount(dataset.unit_ids[rows], fractions * (ratios / factor - 1))
    factor = float(np.exp(_shrink_estimate(np.log(factor), unit_errors @ unit_errors)))
    return [
        FoldResult(
            member=replace(result.member, mean_factor=factor),
            held_out_rows=result.held_out_rows,
            scores=scaler.transform(factor * scaler.inverse_transform(result.scores)),
        )
        for result in results
    ]


def _shrink_estimate(estimate: float, variance: float) -> float:
    """Return the posterior mean of a log factor, or 0 if its `estimate` may be due to chance."""
    significant_fraction = 1 - _SHRINKAGE_THRESHOLD**2 * variance / (estimate**2 + 1e-300)
    return estimate * max(significant_fraction, 0) * _PRIOR_STD**2 / (_PRIOR_STD**2 + variance)
