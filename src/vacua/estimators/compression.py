"""The estimator that `compress` returns."""

import warnings
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from vacua import backends
from vacua.estimators import validation
from vacua.export.compression import MAX_LOSS, compress_ensemble
from vacua.export.distillation import SYNTHETIC_ROW_COUNT
from vacua.problem.validation import resolve_seed

if TYPE_CHECKING:
    from vacua.estimators.base import KernelLearningEstimator


def compress_estimator[Estimator: KernelLearningEstimator](
    model: Estimator, n_centers: int | None, notes: dict[str, Any]
) -> Estimator:
    """Return a copy of the fitted `model` on `n_centers` centers, with these `notes`."""
    if n_centers is not None:
        validation.check_positive_integer("n_centers", n_centers)
        if n_centers > SYNTHETIC_ROW_COUNT:
            raise ValueError(f"n_centers must be at most {SYNTHETIC_ROW_COUNT}, not {n_centers}.")
    rng = np.random.default_rng(resolve_seed(model.random_state))
    with backends.use_device(model.device):
        ensemble, loss = compress_ensemble(model.ensemble_, model._recall_targets(), n_centers, rng)
    center_count = max(len(member.expansion.alpha) for member in ensemble.members)
    if n_centers is None and loss >= MAX_LOSS:
        warnings.warn(
            f"The compressed model's held-out error is {loss - 1:.1%} above the full model's, on "
            f"{center_count:,} centers. The full model may depend on rare categories or on a fine "
            "scale, for which a larger n_centers can help.",
            stacklevel=4,
        )

    attributes = {"compression_loss_": loss, "notes_": deepcopy(notes)}
    if factors := vars(model).get("_row_factors_"):
        dataset = ensemble.dataset
        ones = np.ones(len(dataset.y))
        attributes["_targets_"] = dataset.y
        attributes["_row_factors_"] = factors | {
            name: ones for name, values in factors.items() if isinstance(values, np.ndarray)
        }
    compressed = copy(model)
    compressed._set_fit(ensemble, attributes)
    return compressed
