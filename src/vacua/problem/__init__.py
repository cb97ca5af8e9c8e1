"""The objective J on a weighted sample, with its minimizer and its gradient."""

from vacua.problem.metrics import factor_metric
from vacua.problem.minimizer import Minimizer
from vacua.problem.sample import DivergentGradientError, Problem

__all__ = ["DivergentGradientError", "Minimizer", "Problem", "factor_metric"]
