"""Saving and loading estimators."""

from os import PathLike
from typing import Any

import numpy as np

from vacua import storage
from vacua.backends.devices import PORTABLE_DEVICES
from vacua.estimators.base import KernelLearningEstimator
from vacua.estimators.classifier import KernelLearningClassifier
from vacua.estimators.multiple_kernels import MultipleKernelRegressor
from vacua.estimators.regressor import KernelLearningRegressor
from vacua.estimators.ridges import RidgeFunctionRegressor

_ESTIMATOR_TYPES: dict[str, type[KernelLearningEstimator]] = {
    "classification": KernelLearningClassifier,
    "regression": KernelLearningRegressor,
    "multiple kernels": MultipleKernelRegressor,
    "ridge functions": RidgeFunctionRegressor,
}
# The fitted attributes beside the ensemble, by their keys in the file.
_ATTRIBUTE_NAMES = {
    "target_names": "target_names_",
    "notes": "notes_",
    "classes": "classes_",
    "flat": "_has_1d_target_",
    "targets": "_targets_",
    "row_factors": "_row_factors_",
    "kernels": "_kernels_",
    "compression_loss": "compression_loss_",
    "eta": "eta_",
    "objective": "objective_",
    "duality_gap": "duality_gap_",
}


def save(model: KernelLearningEstimator, path: str | PathLike[str]) -> None:
    """Write the fitted `model` to `path`. An earlier file there stays until the new one is whole.

    The file holds the training rows, unless the model is compressed.
    """
    tasks = {estimator_type: task for task, estimator_type in _ESTIMATOR_TYPES.items()}
    if type(model) not in tasks:
        names = [estimator_type.__name__ for estimator_type in tasks]
        raise TypeError(f"save takes one of {names}, not a {type(model).__name__}.")
    state = vars(model)
    saved = storage.SavedModel(
        task=tasks[type(model)],
        options=_get_portable_options(model),
        attributes={key: state[name] for key, name in _ATTRIBUTE_NAMES.items() if name in state},
        ensemble=model._ensemble,
        explanation=model._explanation,
    )
    storage.write_model(saved, path)


def load(path: str | PathLike[str]) -> Any:
    """Return the fitted estimator that `save` wrote to `path`.

    Raises:
        ValueError: The file is damaged, or is from a newer release.
    """
    saved = storage.read_model(path)
    estimator_type = _ESTIMATOR_TYPES.get(saved.task)
    if not estimator_type or set(saved.options) - set(estimator_type().get_params(deep=False)):
        raise ValueError(f"{path} is damaged: it has an unknown task or option.")
    attributes = {
        name: saved.attributes[key]
        for key, name in _ATTRIBUTE_NAMES.items()
        if key in saved.attributes
    }
    model = estimator_type(**saved.options)
    model._set_fit(saved.ensemble, attributes, saved.explanation)
    return model


def _get_portable_options(model: KernelLearningEstimator) -> dict[str, Any]:
    """Return the model's options, with live objects replaced by values that refit the same way."""
    options = model.get_params(deep=False)
    if not isinstance(options["random_state"], int | np.integer):
        options["random_state"] = None
    if options.get("device", "auto") not in PORTABLE_DEVICES:
        options["device"] = "auto"  # so that the model loads and predicts on any machine
    metric = options.get("metric")
    if hasattr(metric, "sigma"):  # a vacuum
        options |= {"metric": metric.sigma, "kernel": options["kernel"] or metric.problem.kernel}
    return options
