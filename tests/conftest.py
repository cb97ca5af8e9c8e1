"""Runs every test, and every process that a test starts, with bounds-checked compiled code.

vacua reads the variable when its compiler is imported, so this file imports vacua only in fixtures.
"""

import os
from dataclasses import replace

import pytest

os.environ.setdefault("VACUA_BOUNDS_CHECK", "1")


@pytest.fixture
def short_training(monkeypatch):
    """Run every stage of a fit, but with two members a family and a fraction of the iterations.

    This is for tests of an interface or an invariance. Tests of accuracy need the defaults.
    """
    from vacua.estimators.base import KernelLearningEstimator
    from vacua.learning.trainer import KernelTrainer

    def shorten_optimizer(optimize):
        def run_optimizer(trainer, iteration_count, *arguments, **options):
            return optimize(trainer, -(-iteration_count // 5), *arguments, **options)

        return run_optimizer

    config = replace(KernelLearningEstimator.training_config, max_members=2)
    monkeypatch.setattr(KernelLearningEstimator, "training_config", config)
    monkeypatch.setattr(KernelTrainer, "run_adam", shorten_optimizer(KernelTrainer.run_adam))
    monkeypatch.setattr(KernelTrainer, "run_lbfgs", shorten_optimizer(KernelTrainer.run_lbfgs))
    monkeypatch.setattr("vacua.additive.ridge_optimization._MAX_ITERATIONS", 3)
