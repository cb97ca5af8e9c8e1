"""`MultipleKernelRegressor`, and the scikit-learn checks of both additive estimators."""

import numpy as np
import pandas as pd
import pytest
from dense import compute_rms
from scipy.spatial.distance import cdist
from sklearn.preprocessing import scale
from sklearn.utils.estimator_checks import parametrize_with_checks

import vacua
from vacua import MultipleKernelRegressor, RidgeFunctionRegressor, learn_kernel_weights
from vacua.additive import kernel_dictionary
from vacua.kernels import Gaussian, Sobolev


def make_table(n):
    """Return a frame whose columns a, b and kind determine the target, and that target."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n, 4)) * [1, 1e3, 1, 1], columns=list("abcd"))
    X["kind"] = rng.choice(["p", "q", "r"], n)
    return X, np.sin(2 * X.a) + X.b / 1e3 + (X.kind == "q") + 0.1 * rng.normal(size=n)


@parametrize_with_checks([MultipleKernelRegressor(columns="all"), RidgeFunctionRegressor(1)])
@pytest.mark.usefixtures("short_training")
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("max_stored_rows", [60, 25], ids=["stored", "implicit"])
@pytest.mark.parametrize("p", [1, 2])
def test_regressor_matches_learn_kernel_weights(p, max_stored_rows, monkeypatch):
    monkeypatch.setattr(kernel_dictionary, "MAX_STORED_ROWS", max_stored_rows)
    frame, y = make_table(60)
    X = frame[list("abcd")].to_numpy()
    profiles = [Gaussian(), Sobolev(0.5)]
    column_groups = [[0], [1, 2]]
    model = MultipleKernelRegressor(profiles, column_groups, p, lam=0.01).fit(X, y)

    grams = []
    for columns in column_groups:
        Z = scale(X)[:, columns]
        grams += [profile(cdist(Z, Z, "sqeuclidean") / len(columns)) for profile in profiles]
    expected = learn_kernel_weights(grams, scale(y), lam=0.01, p=p)
    assert model.eta_ == pytest.approx(expected.eta, abs=1e-5)
    assert model.objective_ == pytest.approx(expected.value, rel=1e-7)
    assert model.duality_gap_ <= 1e-8 * model.objective_
    expected_predictions = expected.predict(grams) * np.std(y) + y.mean()
    assert model.predict(X) == pytest.approx(expected_predictions, abs=1e-5)


def test_default_kernels_select_the_relevant_columns_and_round_trip(tmp_path):
    X, y = make_table(1200)
    model = MultipleKernelRegressor().fit(X[:200], y[:200])
    vacua.save(model, tmp_path / "model")
    loaded = vacua.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.kernel_weights_, model.kernel_weights_)
    weights = loaded.kernel_weights_.groupby("columns").eta.sum()
    assert weights.sum() == pytest.approx(1)
    assert set(weights.nlargest(3).index) == {("a",), ("b",), ("kind",)}
    assert loaded.duality_gap_ <= 1e-8 * loaded.objective_
    assert compute_rms(loaded.predict(X[200:]) - y[200:]) < 0.13
    lower, upper = loaded.predict_interval(X[200:]).T
    assert 0.84 < np.mean((lower < y[200:]) & (y[200:] < upper)) < 0.96


def test_column_groups_by_name_and_by_index_agree_with_a_constant_column():
    X, y = make_table(50)
    X["c"] = 1.0
    by_name = MultipleKernelRegressor(Gaussian(), [["a", "b"], "c", "kind"]).fit(X, y)
    by_index = MultipleKernelRegressor(Gaussian(), [range(2), 2, np.array([4])]).fit(X, y)
    assert list(by_index.kernel_weights_["columns"]) == [("a", "b"), ("c",), ("kind",)]
    assert by_name.eta_ == pytest.approx(by_index.eta_)


def test_replicates_do_not_leak_into_the_selection_of_lam():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 3)
    X = rng.normal(size=(40, 2))[groups] + 1e-3 * rng.normal(size=(120, 2))
    y = X[:, 0] + rng.normal(size=40)[groups]
    model = MultipleKernelRegressor(Gaussian(0.5), "all")
    expected = model.fit(X[::3], y[::3]).predict(X + 0.1)  # from one row per group
    assert compute_rms(model.fit(X, y, groups=groups).predict(X + 0.1) - expected) < 0.05
    assert compute_rms(model.fit(X, y).predict(X + 0.1) - expected) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": [["a", "z"]]}, "'z', which is not a column"),
        ({"columns": [[5]]}, "5, which is not a column"),
        ({"columns": [[]]}, "an empty group"),
        ({"columns": "a"}, "columns must be"),
        ({"columns": []}, "1 to 2,000 kernels"),
        ({"kernel": "rbf"}, "must be a profile"),
        ({"p": 0}, "p must be"),
        ({"lam": -1}, "lam"),
    ],
)
def test_invalid_options_raise_value_error(options, message):
    X, y = make_table(20)
    with pytest.raises(ValueError, match=message):
        MultipleKernelRegressor(**options).fit(X, y)
