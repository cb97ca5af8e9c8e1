"""Bayesian optimization: selection of the rows to measure next."""

from vacua.bayesopt.goals import find_pareto_front

__all__ = ["find_pareto_front"]
