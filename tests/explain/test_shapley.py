"""`explain` against exact Shapley values, and incremental path scores against full predictions."""

import pickle
from dataclasses import replace
from math import comb
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import vacua
from vacua.explain.background import _schedule_rows
from vacua.explain.permutation_paths import PathEvaluator, PermutationPaths, ScoreTerm
from vacua.kernels import RationalQuadratic
from vacua.kernels.trends import Trend

MODEL_FILES = sorted((Path(__file__).parents[1] / "estimators/saved").glob("*.vacua"))
WORDS = ["red", "green", "fast", "slow", "car", "boat", "old", "new"]


def make_table(n, seed):
    rng = np.random.default_rng(seed)
    texts = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS, (30, 4))]
    X = pd.DataFrame({"a": rng.normal(size=n), "kind": rng.choice(["p", "q", "$r^$"], n)})
    X["b"] = X.a / 2 + rng.normal(size=n)
    X["note"] = rng.choice(texts, n)
    y = np.tanh((X.a * X.b).where(X.kind == "p", 0)) + X.a / 2 + X.note.str.contains("red")
    return X, y + rng.normal(0, 0.1, n)


def compute_exact_shapley_values(predict, row, background, weights):
    """Enumerate all coalitions, each as a bit mask over the columns."""
    d = background.shape[1]
    coalition_values = []
    for mask in range(2**d):
        fixed_cells = {name: row[name] for j, name in enumerate(background) if mask >> j & 1}
        predictions = predict(background.assign(**fixed_cells))
        coalition_values.append(np.average(predictions, axis=0, weights=weights))

    def compute_term(mask, j):
        contribution = coalition_values[mask | 1 << j] - coalition_values[mask]
        return contribution / (d * comb(d - 1, mask.bit_count()))

    return [
        sum(compute_term(mask, j) for mask in range(2**d) if not mask >> j & 1) for j in range(d)
    ]


def compute_relative_error(model, predict, X_test, X_train, weights=None):
    expected = np.array(
        [
            compute_exact_shapley_values(predict, row, X_train, weights)
            for _, row in X_test.iterrows()
        ]
    )
    return np.linalg.norm(model.explain(X_test).values - expected) / np.linalg.norm(expected)


def sum_contributions(contributions):
    return contributions.values.sum(axis=1) + contributions.base_values


@pytest.fixture(scope="module")
def regressor():
    return vacua.KernelLearningRegressor().fit(*make_table(160, seed=0))


def test_values_match_exact_enumeration(regressor):
    X_train, _ = make_table(160, seed=0)
    X_test, _ = make_table(5, seed=1)
    X_test.loc[0, "kind"] = "never seen"
    assert compute_relative_error(regressor, regressor.predict, X_test, X_train) < 0.03
    contributions = regressor.explain(X_test)
    assert contributions.base_values == pytest.approx(regressor.predict(X_train).mean())
    assert sum_contributions(contributions) == pytest.approx(regressor.predict(X_test))
    assert contributions.feature_names == list(X_train)
    assert contributions.data.tolist() == X_test.to_numpy().tolist()


def test_probabilities_with_sample_weights_and_class_weights():
    X_train, y = make_table(90, seed=0)
    X_test, _ = make_table(4, seed=1)
    labels = np.array(["low", "mid", "top"])[np.digitize(y, [0, 0.8])]
    weights = np.arange(90) % 3
    model = vacua.KernelLearningClassifier(metric="diagonal", class_weight={"low": 3})
    model.fit(X_train, labels, sample_weight=weights)
    assert compute_relative_error(model, model.predict_proba, X_test, X_train, weights) < 0.03

    weighted = model.explain(X_test, target="top")
    assert sum_contributions(weighted) == pytest.approx(model.predict_proba(X_test)[:, 2])
    model.set_params(class_weight=None)
    assert model.explain(X_test, target="top").base_values[0] > weighted.base_values[0] + 0.01
    with pytest.raises(ValueError, match=r"no class 'high'\. Its classes are 'low', 'mid', 'top'"):
        model.explain(X_test, target="high")


def test_multiple_targets_with_missing_values():
    X_train, y = make_table(90, seed=0)
    X_test, _ = make_table(4, seed=1)
    X_train = X_train[["a", "b", "kind"]]
    X_test = X_test[["a", "b", "kind"]]
    Y = pd.DataFrame({"u": y, "v": (100 * np.abs(X_train.b)).where(X_train.index % 4 > 0)})
    model = vacua.KernelLearningRegressor(metric="diagonal").fit(X_train, Y)
    assert compute_relative_error(model, model.predict, X_test, X_train) < 0.03
    contributions = model.explain(X_test)
    assert contributions.output_names == ["u", "v"]
    assert contributions.base_values.shape == (4, 2)
    assert set(model.effect("b").target) == {"u", "v"}


def assert_path_scores_match_predictions(ensemble, X, tolerance):
    sample = ensemble.dataset.sample
    terms = [ScoreTerm.from_member(member) for member in ensemble.members]
    evaluator = PathEvaluator(terms, sample.source_columns, ensemble.used_columns)
    permutations = np.random.default_rng(0).random((6, len(evaluator.columns))).argsort(axis=1)
    paths = PermutationPaths(sample.X[:6], permutations, np.ones(6))
    actual = evaluator.compute_scores(X, paths)
    for path_index, columns in enumerate(evaluator.columns[permutations]):
        rows = X.copy()
        for step, column in enumerate([*columns, *columns], start=1):
            replacement = paths.background_rows[path_index] if step <= len(columns) else X
            rows = np.where(sample.source_columns == column, replacement, rows)
            expected = ensemble.predict_scores(rows)
            np.testing.assert_allclose(actual[:, path_index, step], expected, 1e-9, tolerance)


def test_path_scores_with_a_trend_and_extreme_rows(regressor):
    ensemble = regressor.ensemble_
    X_test, _ = make_table(4, seed=2)
    X_test["a"] *= [1, 1, 1e3, 1e40]  # evaluated in float32, in float64, and by full predictions
    trend_feature = 1 + ensemble.dataset.feature_scaler.categorical_columns[0]
    ones = np.ones((1, 1))
    trend = Trend(np.array([trend_feature]), np.array([[-1, 1]]), ones, ones, ones, ones)
    members = [
        replace(member, hyperparameters=member.hyperparameters.replace_kernel(trend=trend))
        for member in ensemble.members[:2]
    ]
    inputs = ensemble.compute_inputs(ensemble.encoder.parse_table(X_test))
    ensemble = replace(ensemble, members=members, extrapolator=None)  # as in a file of format 2
    assert_path_scores_match_predictions(ensemble, inputs, 2e-3)


def test_path_scores_with_a_tabulated_profile():
    X = np.random.default_rng(0).normal(size=(300, 3))
    Y = np.column_stack([np.sin(X.sum(axis=1)), X[:, 0]])
    model = vacua.KernelLearningRegressor(
        kernel=RationalQuadratic(), metric=np.eye(3) + 1, lam=0.01
    )
    assert_path_scores_match_predictions(model.fit(X, Y).ensemble_, X[:3] + 0.1, 1e-4)


def test_values_do_not_depend_on_the_other_rows_in_the_call(regressor):
    X_test, _ = make_table(6, seed=3)
    single_row_values = regressor.explain(X_test[4:5]).values
    batch_values = regressor.explain(X_test).values
    np.testing.assert_allclose(single_row_values[0], batch_values[4], atol=1e-9)
    assert regressor.explain(X_test[:0]).values.shape == (0, 4)


def test_explainer_caches_are_not_pickled(regressor):
    X_test, _ = make_table(1, seed=3)
    expected = regressor.explain(X_test).values
    regressor.effect("a")
    serialized = pickle.dumps(regressor)
    for class_name in (b"ShapleyExplainer", b"AleExplainer", b"SamplingError"):
        assert class_name not in serialized
    np.testing.assert_array_equal(pickle.loads(serialized).explain(X_test).values, expected)


def test_explanations_follow_an_update():
    X, y = make_table(60, seed=0)
    X = X[["a", "b"]]
    model = vacua.KernelLearningRegressor(metric=np.eye(2), lam=0.01).fit(X[:30], y[:30])
    model.explain(X[:3])
    model.update(X[30:], y[30:] + 1)
    assert sum_contributions(model.explain(X[:3])) == pytest.approx(model.predict(X[:3]))


def test_every_prefix_of_the_row_schedule_matches_the_probabilities():
    probabilities = np.arange(1, 51) / 1275
    for length in (200, 2000):
        counts = np.bincount(_schedule_rows(probabilities, 2000)[:length], minlength=50)
        assert np.abs(counts - length * probabilities).max() < 1.5


@pytest.mark.parametrize("path", MODEL_FILES, ids=lambda path: path.stem)
def test_released_model_files_can_be_explained(path):
    model = vacua.load(path)
    is_classifier = hasattr(model, "classes_")
    X = pd.DataFrame({"size": [0.3, np.nan, 3], "shop": ["shop 1", "new shop", None]})
    X["day"] = pd.to_datetime(["2024-02-03", "2024-08-09", "2025-01-01"])
    target = model.classes_[-1] if is_classifier else None
    contributions = model.explain(X, target=target, tolerance=0.1)
    expected = model.predict_proba(X)[:, -1] if is_classifier else model.predict(X)
    assert sum_contributions(contributions) == pytest.approx(expected)

    # The target steps up by 2 above a size of 1, and the class "b" is that of low targets.
    sign = -1 if target == "b" else 1
    assert sign * np.ravel(contributions.values[2, 0] - contributions.values[0, 0])[0] > 0.3
    curve = model.effect("size", target=contributions.output_names[0])
    assert sign * (curve.effect.iloc[-1] - curve.effect.iloc[0]) > 0.3
    assert (curve.lower <= curve.effect).all()
    selected_count = model.get_support().sum()
    assert len(model.interactions()) == selected_count * (selected_count - 1) / 2


def test_shap_plots_accept_the_values(regressor):
    import shap  # here, because its import takes seconds

    plt.switch_backend("Agg")
    X_test = make_table(4, seed=1)[0].assign(kind=["$r^$", "p", None, "unseen"])
    explanation = regressor.explain(X_test).to_shap()
    ax = shap.plots.waterfall(explanation[0], show=False)
    ax.figure.canvas.draw()
    assert any(
        r"\$r^\$ = kind" in label.get_text() for label in ax.figure.axes[0].get_yticklabels()
    )
    plt.close("all")
    for plot in (shap.plots.beeswarm, shap.plots.bar, shap.plots.violin):
        plot(explanation, show=False)
        labels = plt.gcf().axes[0].get_yticklabels()
        assert {label.get_text() for label in labels} == set(X_test.columns)
        plt.close("all")
