"""The `n_jobs` option of the estimators, and the thread limit behind it."""

import threading

import numpy as np
import pytest

import vacua
from vacua import backends
from vacua.backends import threads
from vacua.estimators.parallelism import limit_jobs

pytestmark = pytest.mark.usefixtures("short_training")

TIMEOUT = 60  # seconds; only a deadlock waits this long
X = np.random.default_rng(0).normal(size=(40, 2))
Y = np.sin(X[:, 0])


@pytest.fixture(autouse=True)
def four_cores(set_core_count):
    set_core_count(4)


@pytest.fixture
def core_counts(monkeypatch):
    """Return the set that receives the pool's core count at each operation of the CPU backend."""
    counts = set()

    def record_and_map(function, tasks):
        counts.add(threads.get_thread_pool().core_count)
        return threads.parallel_map(function, tasks)

    monkeypatch.setattr("vacua.backends.cpu.backend.parallel_map", record_and_map)
    return counts


@pytest.mark.parametrize(
    ("n_jobs", "expected"), [(None, 4), (-1, 4), (-2, 3), (-9, 1), (1, 1), (2, 2), (9, 4)]
)
def test_tasks_run_on_n_jobs_threads(n_jobs, expected):
    barrier = threading.Barrier(expected, timeout=TIMEOUT)

    def get_thread_id(_):
        barrier.wait()
        return threading.get_ident()

    with limit_jobs(n_jobs):
        thread_ids = backends.parallel_map(get_thread_id, range(12))
    assert len(set(thread_ids)) == expected
    assert threads.get_thread_pool().core_count == 4


def test_workers_inherit_the_limit_and_cannot_raise_it():
    def get_core_count(_):
        with limit_jobs(3):
            return threads.get_thread_pool().core_count

    with limit_jobs(2):
        assert backends.parallel_map(get_core_count, range(4)) == [2] * 4


@pytest.mark.parametrize("n_jobs", [0, 1.5, "all"])
def test_invalid_n_jobs_raises(n_jobs):
    with pytest.raises(ValueError, match="n_jobs must be None or a nonzero integer"):
        vacua.KernelLearningRegressor(n_jobs=n_jobs).fit(X, Y)


@pytest.mark.parametrize("estimator", [vacua.RidgeFunctionRegressor, vacua.MultipleKernelRegressor])
def test_additive_estimators_take_n_jobs_and_save_it(estimator, core_counts, tmp_path):
    vacua.save(estimator(n_jobs=np.int64(2)).fit(X, Y), tmp_path / "model")
    assert core_counts == {2}
    assert vacua.load(tmp_path / "model").n_jobs == 2


def test_classifier_methods_obey_n_jobs(core_counts):
    model = vacua.KernelLearningClassifier(metric="diagonal", n_jobs=1).fit(X, Y > 0)
    model.update(X[:3] + 1, Y[:3] > 0)
    for method in ("predict", "predict_proba", "describe_rows", "transform", "is_far"):
        getattr(model, method)(np.tile(X, (10, 1)))
    model.explain(X[:2])
    model.effect(0)
    model.interactions()
    assert core_counts == {1}


def test_regressor_methods_obey_n_jobs(core_counts):
    model = vacua.KernelLearningRegressor(metric="diagonal", n_jobs=1).fit(X, Y)
    methods = "predict_interval", "predict_gradient", "describe_rows", "sample_y", "suggest"
    for method in ("predict", *methods):
        getattr(model, method)(np.tile(X, (10, 1)))
    model.loo_residuals()
    model.predict_quantiles(np.tile(X, (10, 1)), [0.5])
    assert core_counts == {1}
