"""Kernel learning: fit f(Ux), learn U, and see which directions and scales matter."""

import lazy_loader

from vacua import _sources  # noqa: F401  (records the files' state before any module is loaded)

# The names in __init__.pyi are imported on first use, so that `vacua --help` loads no NumPy.
__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__all__ = [
    "KernelLearningClassifier",
    "KernelLearningRegressor",
    "MultipleKernelRegressor",
    "Problem",
    "RidgeFunctionRegressor",
    "export_onnx",
    "find_vacua",
    "learn_kernel_weights",
    "load",
    "save",
]
