"""The regressor's `loss`, and the arguments that say how each target was measured."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from vacua.ensemble.preparation import InputRows
from vacua.likelihoods import GaussianLikelihood, Likelihood, TweedieLikelihood
from vacua.preprocessing.errors import RowError

LIKELIHOODS: dict[str, Likelihood] = {
    "auto": GaussianLikelihood(),
    "squared_error": GaussianLikelihood(),
    "poisson": TweedieLikelihood(power=1),
    "gamma": TweedieLikelihood(power=2),
    "tweedie": TweedieLikelihood(power=1.5),
}
_MIN_NOISE_RATIO = 1e-3  # of a row's `noise_std` to the median, so that 0 gives a finite weight


class MeasurementOptions(NamedTuple):
    """The `exposure` and the `noise_std` of a fit or an update, as the user gave them."""

    exposure: Any = None
    noise_std: Any = None

    @property
    def given_names(self) -> list[str]:
        """The names of the arguments that are not None."""
        return [name for name, value in self._asdict().items() if value is not None]

    def apply_to_rows(self, rows: InputRows) -> InputRows:
        """Return `rows` with targets per unit of exposure, and with the precision of each.

        Raises:
            ValueError: If a value is missing or negative, or a target is not 0 at exposure 0.
        """
        if self.exposure is not None:
            exposures = check_row_values("exposure", self.exposure, len(rows.y))
            is_unexposed = exposures == 0
            is_invalid = is_unexposed & (rows.weights > 0) & np.nan_to_num(rows.y).any(axis=1)
            if is_invalid.any():
                raise RowError("exposure is 0 but the target is not, at row", is_invalid.argmax())
            rows = rows.exclude_rows(is_unexposed)
            if not rows.weights.any():
                raise ValueError("exposure is 0 in every row.")
            exposures = np.where(is_unexposed, 1, exposures)
            rates = rows.y / exposures[:, None]
            rows = replace(rows, y=rates, precisions=exposures, exposures=exposures)
        if self.noise_std is not None:
            stds = check_row_values("noise_std", self.noise_std, len(rows.y))
            stds = stds if rows.exposures is None else stds / rows.exposures
            typical_std = np.median(stds[stds > 0]) if stds.any() else 1 / _MIN_NOISE_RATIO
            rows = replace(rows, precisions=np.maximum(stds, _MIN_NOISE_RATIO * typical_std) ** -2)
        return rows


def resolve_loss(loss: Any) -> Likelihood:
    """Return the likelihood of the option `loss`, or raise ValueError."""
    if not isinstance(loss, str) or loss not in LIKELIHOODS:
        raise ValueError(f"loss must be one of {list(LIKELIHOODS)}, not {loss!r}.")
    return LIKELIHOODS[loss]


def check_row_values(name: str, values: Any, row_count: int) -> np.ndarray:
    """Return the argument `name`, one number or one for each row, as floats of shape (row_count,).

    Raises:
        ValueError: If the shape is wrong, or a value is missing, infinite or negative.
    """
    if np.shape(values) not in ((), (row_count,)):
        raise ValueError(f"X has {row_count} rows, but {name} has shape {np.shape(values)}.")
    try:
        numbers = pd.Series(np.ravel(values)).astype("Float64").to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None
    is_invalid = ~np.isfinite(numbers) | (numbers < 0)
    if is_invalid.any():
        value = numbers[is_invalid.argmax()]
        fault = "a missing value (NaN)" if np.isnan(value) else f"the value {value:g}"
        raise RowError(
            f"{name} has {fault} at row", is_invalid.argmax(), ". It must be at least 0."
        )
    return np.broadcast_to(numbers, row_count).copy()


def check_probabilities(quantiles: Any) -> np.ndarray:
    """Return `quantiles` as an array of shape (k,), or raise ValueError unless in (0, 1)."""
    probabilities = np.atleast_1d(quantiles)
    is_numeric = (
        probabilities.dtype.kind in "iuf" and probabilities.ndim == 1 and len(probabilities)
    )
    if not is_numeric or not ((probabilities > 0) & (probabilities < 1)).all():
        raise ValueError(
            f"quantiles must lie between 0 and 1, as [0.1, 0.5, 0.9] do, and are {quantiles!r}."
        )
    return probabilities.astype(float)
