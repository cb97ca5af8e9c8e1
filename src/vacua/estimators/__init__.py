"""The scikit-learn estimators, and saving and loading them."""

from vacua.estimators.classifier import KernelLearningClassifier
from vacua.estimators.files import load, save
from vacua.estimators.multiple_kernels import MultipleKernelRegressor
from vacua.estimators.regressor import KernelLearningRegressor
from vacua.estimators.ridges import RidgeFunctionRegressor
from vacua.estimators.stability import selection_stability

__all__ = [
    "KernelLearningClassifier",
    "KernelLearningRegressor",
    "MultipleKernelRegressor",
    "RidgeFunctionRegressor",
    "load",
    "save",
    "selection_stability",
]
