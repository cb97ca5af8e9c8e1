"""The trainer's gradients and its precision."""

from dataclasses import replace

import dense
import numpy as np
import pytest

from vacua.kernels import Component, Gaussian, Sobolev, Term
from vacua.learning import objectives
from vacua.learning.components import TrainableComponent
from vacua.learning.config import ComponentInitializer
from vacua.learning.sample import TrainingSample
from vacua.learning.trainer import KernelTrainer
from vacua.learning.warps import KnotGrid, TrainableWarp
from vacua.likelihoods import ClassIndicatorLikelihood
from vacua.solvers import ConvergenceError
from vacua.solvers.base import run_with_float64_fallback

ROW_COUNT = 45
SMOOTH_INITIALIZER = ComponentInitializer(Term(Sobolev(2.5)), typical_distance=2.0)


def make_sample(d=5, groups=None):
    """Return two targets, with a skewed column and a variable that has two indicator columns."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, d))
    X[:, 1] = np.exp(X[:, 1])
    X[:, -2:] = X[:, -2:] > 0
    y = np.column_stack([np.sin(X[:, 0]), X[:, 1]]) + rng.normal(size=(ROW_COUNT, 2)) / 5
    return TrainingSample(
        X=X - X.mean(axis=0),
        y=y,
        weights=rng.uniform(0.5, 2, ROW_COUNT),
        source_columns=np.minimum(np.arange(d), d - 2),
        groups=groups,
    )


def make_categorical_sample(d=5):
    sample = make_sample(d)
    X = sample.X.copy()
    X[:, 2] = np.arange(ROW_COUNT) % 4 + 1
    return replace(sample, X=X, categorical_columns=np.array([2]))


def make_components(sample):
    """Return one component from each constructor, with each kind of warp."""
    rng = np.random.default_rng(1)
    d = sample.X.shape[1]
    grid = KnotGrid(sample.numeric_X, max_knot_count=12)
    U = rng.normal(size=(2, d)) * sample.numeric_mask
    U[:, 0] = 0
    smooth_term = SMOOTH_INITIALIZER.term
    product_initializer = ComponentInitializer(Term(Gaussian(), 0.5, power=1), typical_distance=1.0)
    fine_initializer = ComponentInitializer(Term(Sobolev(0.5)), typical_distance=2.0)

    rough_warp = TrainableWarp(grid, rough=True)
    pruned = TrainableComponent.create_diagonal(sample, product_initializer, rough_warp)
    pruned.keep_columns(np.arange(1, d))
    smooth_warp = TrainableWarp(grid, rough=False)
    fine_warp = TrainableWarp(grid, rough=False)
    low_rank = Component(smooth_term, scales=np.zeros(d), U=U)
    return [
        TrainableComponent.create_full(sample, SMOOTH_INITIALIZER, rng, smooth_warp),
        pruned,
        TrainableComponent.create_whitened(sample, fine_initializer, fine_warp),
        TrainableComponent.create_wide(sample, SMOOTH_INITIALIZER),
        TrainableComponent.from_component(low_rank, sample.source_columns),
        TrainableComponent.create_fixed(smooth_term, U),
    ]


@pytest.mark.parametrize("criterion", objectives.OBJECTIVES)
@pytest.mark.parametrize(
    ("sample", "lam", "likelihood"),
    [
        pytest.param(make_sample(), None, None, id="narrow"),
        pytest.param(make_sample(60), 0.001, None, id="wide with lam"),
        pytest.param(make_sample(), None, ClassIndicatorLikelihood(), id="classes"),
        pytest.param(make_sample(groups=np.arange(ROW_COUNT) // 3), None, None, id="groups"),
        pytest.param(make_categorical_sample(), None, None, id="categorical"),
        pytest.param(make_categorical_sample(60), None, None, id="wide and categorical"),
    ],
)
def test_gradients_match_finite_differences(criterion, sample, lam, likelihood):
    rng = np.random.default_rng(2)
    trainer = KernelTrainer(
        context=dense.make_training_context(sample, likelihood),
        components=make_components(sample),
        objective=objectives.OBJECTIVES[criterion],
        lam=lam,
        jitter=0.01,
        dtype=np.float64,
    )
    trainer.parameter_vector.value += rng.normal(size=len(trainer.parameter_vector.value)) / 20

    def evaluate_objective():
        return trainer.evaluate_objective([np.arange(ROW_COUNT)], ROW_COUNT)

    dense.assert_gradients_match(trainer.parameters, evaluate_objective, rng)


def test_float32_failure_falls_back_to_float64():
    def fail_in_float32(dtype):
        if dtype is np.float32:
            raise ConvergenceError
        return dtype

    assert run_with_float64_fallback(fail_in_float32, np.float32) is np.float64
