"""Training on more threads than there may be cores."""

import dense
import numpy as np
import pytest

from vacua import KernelLearningRegressor
from vacua.backends.threads import get_thread_pool
from vacua.kernels import Gaussian, Sobolev, Term
from vacua.learning.budget import Budget
from vacua.learning.components import TrainableComponent
from vacua.learning.config import ComponentInitializer
from vacua.learning.objectives import OBJECTIVES
from vacua.learning.sample import TrainingSample
from vacua.learning.trainer import KernelTrainer

TERMS = Term(Sobolev(2.5)), Term(Gaussian(), 0.5, 1)
CATEGORICAL_COLUMNS = np.array([3])


def make_table(rng, row_count=1200):
    """Return three numeric columns and a categorical one, and two targets."""
    X = np.column_stack([rng.normal(size=(row_count, 3)), rng.integers(1, 5, row_count)])
    y = np.sin(X[:, :2] * X[:, 3:]) + rng.normal(size=(row_count, 2)) / 5
    return X, y


def make_trainer():
    rng = np.random.default_rng(0)
    X, y = make_table(rng)
    weights = rng.uniform(0.5, 2, len(X))
    sample = TrainingSample(X, y, weights, np.arange(4), categorical_columns=CATEGORICAL_COLUMNS)
    components = [
        TrainableComponent.create_full(sample, ComponentInitializer(TERMS[0], 2.0), rng),
        TrainableComponent.create_diagonal(sample, ComponentInitializer(TERMS[1], 1.0)),
    ]
    context = dense.make_training_context(sample)
    return KernelTrainer(context, components, OBJECTIVES["loo"], uses_neighbor_groups=True)


def test_training_is_bit_identical_on_any_number_of_cores(set_core_count):
    parameters = []
    for core_count in (1, 2, 7):
        set_core_count(core_count)
        trainer = make_trainer()
        trainer.run_adam(25, Budget())
        trainer.run_lbfgs(3, np.arange(1200).reshape(6, 200))
        parameters.append(trainer.parameter_vector.value.tolist())
        assert get_thread_pool().idle_core_count == core_count - 1
    assert parameters[0] == parameters[1] == parameters[2]


@pytest.mark.parametrize("n", [400, 5200], ids=["several members", "one member, iterative solver"])
@pytest.mark.usefixtures("short_training")
def test_whole_fit_is_bit_identical_on_any_number_of_cores(n, set_core_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3))
    y = np.abs(X[:, 0]) * X[:, 1] + rng.normal(size=n)
    outputs = []
    for core_count in (1, 5):
        set_core_count(core_count)
        model = KernelLearningRegressor().fit(X, y)
        intervals = model.predict_interval(X[:300])
        outputs.append([intervals.tolist(), model.feature_importances_.tolist()])
    assert outputs[0] == outputs[1]


def test_interrupted_training_releases_its_cores(set_core_count):
    def interrupt_training(stage, fraction):
        if fraction > 0.3:
            raise KeyboardInterrupt

    set_core_count(3)
    with pytest.raises(KeyboardInterrupt):
        make_trainer().run_adam(20, Budget(interrupt_training))
    assert get_thread_pool().idle_core_count == 2
