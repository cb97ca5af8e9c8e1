"""Monotonic constraints hold for every row, and survive saving, updates, compression and export."""

import numpy as np
import pandas as pd
import pytest
from commands import run_cli, run_cli_json
from loans import make_loans
from onnx_runtime import run_onnx

import vacua
from vacua import KernelLearningClassifier, KernelLearningRegressor

pytestmark = pytest.mark.usefixtures("short_training", "short_distillation")

CONSTRAINTS = {"income": 1, "debt": -1}
GRIDS = {"income": np.geomspace(10, 1e7, 120), "debt": np.linspace(-3, 4, 120)}


def compute_curves(predict, X, name, grid):
    """Return the predictions (rows, grid) as the column `name` of each row runs over `grid`."""
    repeated = X.iloc[np.arange(len(X)).repeat(len(grid))]
    return predict(repeated.assign(**{name: np.tile(grid, len(X))})).reshape(len(X), -1)


def find_violation(predict):
    """Return the largest step against `CONSTRAINTS`, in ordinary, incomplete and far rows."""
    X = make_loans(6, seed=2).X
    X = pd.concat([X, X.assign(age=np.nan, region="west"), X.assign(age=200, debt=np.nan)])
    curves = [
        sign * compute_curves(predict, X, name, GRIDS[name]) for name, sign in CONSTRAINTS.items()
    ]
    assert (np.diff(curves).sum(axis=2) > 0).all()
    return -np.diff(curves).min()


@pytest.fixture(scope="module")
def wavy_loans():
    """Loans whose target falls with "income" in places."""
    X, y = make_loans(200, seed=0)
    return X, y + np.sin(6 * np.log(X.income.to_numpy()))


def test_constraints_hold_after_loading_update_and_export(wavy_loans, tmp_path):
    assert find_violation(KernelLearningRegressor().fit(*wavy_loans).predict) > 0.01
    model = KernelLearningRegressor(monotonic_cst=CONSTRAINTS).fit(*wavy_loans)
    assert find_violation(model.predict) < 1e-10

    vacua.save(model, tmp_path / "model.vacua")
    loaded = vacua.load(tmp_path / "model.vacua")
    X, y = wavy_loans
    np.testing.assert_allclose(loaded.predict_interval(X), model.predict_interval(X))
    loaded.update(X[:50].assign(age=X.age[:50] + 1), y[:50] + 0.3)
    assert loaded.predict(X).mean() > model.predict(X).mean() + 0.02
    assert find_violation(loaded.predict) < 1e-10

    compressed = loaded.compress(8)
    assert find_violation(compressed.predict) < 1e-10
    vacua.export_onnx(compressed, tmp_path / "model.onnx")
    assert find_violation(lambda X: run_onnx(tmp_path / "model.onnx", X)["prediction"]) < 1e-10


def test_true_constraints_cost_no_accuracy(regressor, loans, new_loans):
    model = KernelLearningRegressor(monotonic_cst=CONSTRAINTS).fit(*loans)
    X, y = new_loans
    assert np.std(model.predict(X) - y) < 1.02 * np.std(regressor.predict(X) - y)
    lower, upper = model.predict_interval(X).T
    assert 0.85 < np.mean((lower <= y) & (y <= upper)) < 0.95
    explanation = model.explain(X[:5])
    totals = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(totals, model.predict(X[:5]), atol=1e-4)
    assert model.effect("income").effect.is_monotonic_increasing
    assert model.get_support()[[0, 1, 3]].all()
    with pytest.raises(ValueError, match="loo_residuals is not available"):
        model.loo_residuals()


def test_probabilities_and_counts(wavy_loans):
    X, y = wavy_loans
    classifier = KernelLearningClassifier(monotonic_cst=[1, -1, 0, 0, 0]).fit(X, y > 0.5)
    assert find_violation(lambda X: classifier.predict_proba(X)[:, 1]) < 1e-10
    counts = np.random.default_rng(0).poisson(np.exp(y / 2))
    model = KernelLearningRegressor(loss="poisson", monotonic_cst=CONSTRAINTS).fit(X, counts)
    assert find_violation(model.predict) < 1e-10


def test_constrained_columns_interact():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.random(300), "b": rng.random(300), "on": rng.integers(2, size=300)})
    f = 3 * X.a * X.b + 2 * X.on * X.a
    model = KernelLearningRegressor(monotonic_cst={"a": 1, "b": 1})
    assert np.std(model.fit(X, f + rng.normal(0, 0.1, 300)).predict(X) - f) < 0.12


def test_ordered_categories_and_dates():
    rng = np.random.default_rng(0)
    levels = pd.Categorical(list("ABCDE"), ordered=True)
    codes = np.append(rng.choice([0, 1, 2, 3], 148), [4, 4])
    dates = pd.date_range("2020-01-01", periods=150)
    X = pd.DataFrame({"grade": levels[codes], "date": dates})
    y = np.array([0, 2, 1, 3, 4])[codes] + dates.day_of_week % 2 + np.arange(150) / 50
    model = KernelLearningRegressor(monotonic_cst={"grade": 1, "date": 1}).fit(X, y)
    grids = {"grade": list("ABCDE"), "date": pd.date_range("2019-11-01", "2020-09-01")}
    for predict in (model.predict, model.compress(8).predict):
        for name, grid in grids.items():
            curves = compute_curves(predict, X[:3], name, grid)
            assert np.diff(curves).min() > -1e-10
            assert np.ptp(curves, axis=1).min() > 1


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"salary": 1}, "salary"),
        ({"region": 1}, "'region' has unordered categories"),
        ({"income": 2}, "1, -1 or 0, not 2 for 'income'"),
        ([1, 0], "each of the 5 columns"),
    ],
)
def test_invalid_constraints_are_refused(loans, constraints, message):
    with pytest.raises(ValueError, match=message):
        KernelLearningRegressor(monotonic_cst=constraints).fit(*loans)


def test_three_classes_are_refused(loans):
    model = KernelLearningClassifier(monotonic_cst=CONSTRAINTS)
    with pytest.raises(ValueError, match="one numeric target, or two classes"):
        model.fit(loans.X, np.digitize(loans.y, [0, 1]))


def test_command_constrains_the_positive_class(wavy_loans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = wavy_loans
    X.assign(status=np.where(y > 0.5, "good", "poor")).to_csv("loans.csv", index=False)
    arguments = "fit", "loans.csv", "--target", "status", "--increasing", "income", "--decreasing"
    run_cli_json(*arguments, "debt", "--positive", "good", "--holdout", 0)
    model = vacua.load("model.vacua")
    assert find_violation(lambda X: model.predict_proba(X)[:, 0]) < 1e-10
    assert "cannot be both" in run_cli(*arguments, "income").stderr
