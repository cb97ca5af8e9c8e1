"""Categories, missing values, text and time, through whole fits."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dense import compute_rms

import vacua
from vacua import KernelLearningRegressor
from vacua.learning.config import TrainingConfig

WORDS = np.array(["red", "green", "old", "new", "tea", "wine", "cake", "fresh", "dry", "big"])


def make_fast_regressor(**options):
    model = KernelLearningRegressor(**options)
    model.training_config = TrainingConfig(families=("flexible",), max_members=1)
    return model


def make_mixed_table(n, seed):
    """Return a table in which each type of column has an effect of about the same size."""
    rng = np.random.default_rng(seed)
    shop, words, day = (
        rng.integers(40, size=n),
        rng.integers(10, size=(n, 5)),
        rng.integers(400, size=n),
    )
    weight, size = rng.uniform(1, 9, n).round(2), rng.normal(size=n)
    X = pd.DataFrame(
        {
            "shop": [f"s{s}" for s in shop],
            "note": [" ".join(row) for row in WORDS[words]],
            "day": pd.Timestamp("2024") + pd.to_timedelta(day, "D"),
            "weight": [f"{w} kg" for w in weight],
            "size": np.where(rng.random(n) < 0.4, np.nan, size),
            "twin": size + rng.normal(size=n) / 10,
            "idle": rng.choice([*"abc"], n),
        }
    )
    expected = np.sin(shop**2) + (words == 0).any(axis=1) + np.sin(day / 4) + day / 200 + weight / 4
    return X, expected + size / 2


@pytest.mark.parametrize("solver", ["cholesky", "cg", "nystrom", "clusters"])
def test_every_column_type_works_in_every_solver_and_in_the_file(solver, tmp_path):
    (X, y), (X_test, expected) = make_mixed_table(900, 0), make_mixed_table(300, 1)
    model = make_fast_regressor(solver=solver).fit(
        X, y + np.random.default_rng(2).normal(size=900) / 10
    )
    assert compute_rms(model.predict(X_test) - expected) < 0.3
    assert model.get_support()[:4].all()
    assert not model.get_support()[-1]
    vacua.save(model, tmp_path / "model")
    np.testing.assert_array_equal(
        vacua.load(tmp_path / "model").predict_interval(X_test), model.predict_interval(X_test)
    )


@pytest.mark.usefixtures("short_training")
def test_every_column_type_works_on_a_device():
    pytest.importorskip("torch")
    (X, y), (X_test, expected) = make_mixed_table(300, 0), make_mixed_table(100, 1)
    model = make_fast_regressor(device="torch-cpu").fit(X, y)
    predictions = model.predict(X_test)
    assert compute_rms(predictions - expected) < 0.6
    np.testing.assert_allclose(
        model.set_params(device="cpu").predict(X_test), predictions, atol=1e-8
    )


def test_every_column_type_works_on_dask(monkeypatch):
    dataframe = pytest.importorskip("dask.dataframe")
    monkeypatch.setattr("vacua.distributed.streaming.MIN_SAMPLE_ROW_COUNT", 600)
    monkeypatch.setattr("vacua.distributed.streaming.MAX_MODEL_CELL_COUNT", 0)
    (X, y), (X_test, expected) = make_mixed_table(2000, 0), make_mixed_table(300, 1)
    model = make_fast_regressor().fit(dataframe.from_pandas(X.assign(y=y), npartitions=3), "y")
    assert model.dataset_.streamed_weight == 1400
    assert (
        compute_rms(
            model.predict(dataframe.from_pandas(X_test, npartitions=2)).compute() - expected
        )
        < 0.35
    )


def test_the_width_does_not_grow_with_the_categories():
    rng = np.random.default_rng(0)
    shop = rng.integers(300, size=1500)
    X, effects = pd.DataFrame({"shop": [f"s{s}" for s in shop]}), rng.normal(size=300)[shop]
    model = make_fast_regressor().fit(X, effects + rng.normal(size=1500) / 4)
    assert model.encoder_.names == ["shop"]
    assert compute_rms(model.predict(X) - effects) < 0.14


def test_rare_categories_keep_their_effects_on_few_centers(monkeypatch):
    monkeypatch.setattr("vacua.solvers.nystrom.MAX_CENTERS", 64)
    rng = np.random.default_rng(0)
    shop = rng.integers(300, size=3000)
    X, effects = pd.DataFrame({"shop": [f"s{s}" for s in shop]}), rng.normal(size=300)[shop]
    model = make_fast_regressor(solver="nystrom").fit(X, effects + rng.normal(size=3000) / 4)
    assert compute_rms(model.predict(X) - effects) < 0.2


def test_a_pair_of_categories_has_an_effect_that_neither_has_alone():
    a, b = np.random.default_rng(0).integers(6, size=(2, 700))
    X, expected = (
        pd.DataFrame({"a": a.astype(str), "b": b.astype(str)}),
        np.sin(np.pi * (a + b) / 3),
    )
    model = make_fast_regressor().fit(X, expected + np.random.default_rng(1).normal(size=700) / 4)
    assert compute_rms(model.predict(X) - expected) < 0.1


def test_categories_that_are_similar_share_information():
    rng = np.random.default_rng(0)
    shop, x = rng.integers(30, size=1300), rng.uniform(-3, 3, 1300)
    X, expected = pd.DataFrame({"shop": shop.astype(str), "x": x}), shop % 2 * (2 + np.sin(2 * x))
    X["shop"], y = X.shop.astype("category"), expected + rng.normal(size=1300) / 2
    codes_only = make_fast_regressor()
    codes_only.training_config = replace(codes_only.training_config, features=("codes",))
    errors = [
        compute_rms(m.fit(X[:1000], y[:1000]).predict(X[1000:]) - expected[1000:])
        for m in (make_fast_regressor(), codes_only)
    ]
    assert errors[0] < 0.7 * errors[1]


def test_users_and_items_get_embeddings():
    rng = np.random.default_rng(0)
    (u, v), (p, q) = rng.integers(100, size=(2, 2600)), rng.normal(size=(2, 100))
    X, expected = (
        pd.DataFrame({"user": u.astype(str), "item": v.astype(str)}, dtype="category"),
        p[u] * q[v],
    )
    model = make_fast_regressor().fit(X[:2200], expected[:2200] + rng.normal(size=2200) / 4)
    assert compute_rms(model.predict(X[2200:]) - expected[2200:]) < 0.3


def test_a_category_that_only_adds_noise_widens_its_intervals():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=600), "machine": rng.choice([*"abcde"], 600)})
    y = X.x + rng.normal(size=600) * np.where(X.machine == "c", 1, 0.2)
    widths = np.ptp(KernelLearningRegressor().fit(X, y).predict_interval(X), axis=1)
    assert widths[X.machine == "c"].mean() > 2.5 * widths[X.machine != "c"].mean()


def test_a_missing_value_is_imputed_and_its_indicator_is_used():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=900)
    X = latent[:, None] + rng.normal(size=(900, 8)) / 10
    X[rng.random(X.shape) < 0.4] = np.nan
    expected = np.sin(2 * latent) + np.isnan(X[:, 0])
    model = make_fast_regressor().fit(X[:600], expected[:600] + rng.normal(size=600) / 10)
    assert compute_rms(model.predict(X[600:]) - expected[600:]) < 0.15


def make_series(n=200):
    t, rng = np.arange(n, dtype=float), np.random.default_rng(0)
    return t[:, None], t / 20 + np.sin(2 * np.pi * t / 13) + rng.normal(size=n) / 5


def test_a_trend_and_a_cycle_are_extrapolated_with_widening_intervals():
    t, y = make_series()
    model = KernelLearningRegressor().fit(t[:150], y[:150])
    lower, upper = model.predict_interval(t[150:]).T
    assert compute_rms(model.predict(t[150:]) - y[150:]) < 0.3
    assert np.mean((lower < y[150:]) & (y[150:] < upper)) > 0.85
    assert (upper - lower)[-13:].mean() > 1.2 * (upper - lower)[:13].mean()


@pytest.mark.usefixtures("short_training")
def test_the_gradient_follows_trends_and_cycles():
    t, y = make_series()
    model, queries = (
        make_fast_regressor().fit(t[:150], y[:150]),
        np.array([[-4.3], [70.4], [150.7], [190.2]]),
    )
    finite_differences = (model.predict(queries + 1e-5) - model.predict(queries - 1e-5)) / 2e-5
    np.testing.assert_allclose(model.predict_gradient(queries)[:, 0], finite_differences, atol=1e-5)


def test_a_level_shift_persists_in_the_forecast():
    t, rng = np.arange(300.0)[:, None], np.random.default_rng(0)
    model = make_fast_regressor().fit(t, 3.0 * (t[:, 0] > 220) + rng.normal(size=300) / 5)
    assert model.predict([[320], [400]]) == pytest.approx([3, 3], abs=0.8)
