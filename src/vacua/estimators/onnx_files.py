"""Exporting a compressed estimator to ONNX."""

import json
from importlib.util import find_spec
from os import PathLike

from vacua.estimators.base import KernelLearningEstimator
from vacua.estimators.classifier import KernelLearningClassifier
from vacua.estimators.regressor import KernelLearningRegressor
from vacua.io.atomic import replace_atomically


def require_onnx() -> None:
    """Raise ModuleNotFoundError unless the `onnx` package is installed."""
    if not find_spec("onnx"):
        raise ModuleNotFoundError('Export to ONNX needs an extra: pip install "vacua[onnx]".')


def export_onnx(
    model: KernelLearningEstimator, path: str | PathLike[str], level: float = 0.9
) -> None:
    """Write a compressed `model` to `path` as an ONNX graph of standard operators.

    The graph has a 1-D input for each column, by name: float64 with NaN for a missing number,
    strings with "" for a missing category, and float64 days since 1970 for dates. A regressor's
    outputs are `prediction`, `lower` and `upper`, and a classifier's is `probabilities`.

    Args:
        model: The result of `compress`.
        path: The file to write. An earlier file there stays until the new one is whole.
        level: The coverage of the interval from `lower` to `upper`.

    Raises:
        ValueError: If the model is not compressed, or has a column or a profile that ONNX cannot
            express.
    """
    require_onnx()
    from vacua.export.onnx_model import build_classifier_graph, build_regressor_graph

    if not isinstance(model, KernelLearningClassifier | KernelLearningRegressor):
        raise TypeError(f"export_onnx takes a vacua estimator, not a {type(model).__name__}.")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.9, not {level}.")
    ensemble = model._ensemble
    if not ensemble.is_compressed:
        raise ValueError("export_onnx takes a compressed model. Pass model.compress().")
    names = json.dumps([str(name) for name in model._output_names])
    if isinstance(model, KernelLearningClassifier):
        graph = build_classifier_graph(ensemble, model._compute_output_weights())
        metadata = {"classes": names}
    else:
        has_exposure = model._row_factors_["exposures"] is not None
        graph = build_regressor_graph(ensemble, level, has_exposure, not model._has_1d_target_)
        metadata = {"targets": names, "level": str(level)}
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(graph.build_model(metadata).SerializeToString())
