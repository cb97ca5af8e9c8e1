"""Cross-validation, decision thresholds and detection of training rows, through the commands."""

import html
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import make_classification_table, make_regression_table, run_cli, run_cli_json
from sklearn import metrics

import vacua
from vacua.report.page import write_report

SAVED_MODEL_DIRECTORY = Path(__file__).parents[1] / "estimators" / "saved"
FAST_FIT = "--metric", "scalar"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    make_classification_table(150, 0).to_csv(directory / "t.csv", index=False)
    make_classification_table(200, 1).to_csv(directory / "new.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def fit_result(data_directory):
    """The result of a classifier with costs. It writes the model `m` and `folds.csv`."""
    options = "--target", "bought", "--positive", "=yes", "--false-negative-cost", 4, "--folds", 3
    output_options = "--out", data_directory / "m", "--out-of-fold", data_directory / "folds.csv"
    return run_cli_json("fit", data_directory / "t.csv", *options, *FAST_FIT, *output_options)


def test_metrics_match_out_of_fold_file(fit_result, data_directory):
    output = pd.read_csv(data_directory / "folds.csv")
    assert output["id"].tolist() == make_classification_table(150, 0)["id"].tolist()
    assert output["fold"].value_counts().to_dict() == {1: 50, 2: 50, 3: 50}
    is_positive = output["bought"] == "'=Yes"
    probabilities = output["probability_=Yes"]
    assert ((output["prediction"] == "'=Yes") == (probabilities >= 0.2)).all()

    (target,) = fit_result["test"]["targets"]
    scores = target["scores"]["vacua"]
    counts = metrics.confusion_matrix(~is_positive, probabilities < 0.2)
    assert target["confusion"] == {"classes": ["=Yes", "No"], "counts": counts.tolist()}
    assert scores["cost"] == pytest.approx((4 * counts[0, 1] + counts[1, 0]) / 150)
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(is_positive, probabilities))
    assert scores["auc_range"][0] < scores["auc"] < scores["auc_range"][1]
    assert list(target["scores"]) == ["vacua", "fixed kernel", "linear model", "class frequencies"]


def test_fold_is_predicted_by_model_of_other_folds(fit_result, data_directory):
    output = pd.read_csv(data_directory / "folds.csv")
    table = make_classification_table(150, 0)
    train = table[output["fold"] != 2]
    test = table[output["fold"] == 2]
    model = vacua.KernelLearningClassifier(metric="scalar").fit(train[["x"]], train["bought"])
    expected = model.predict_proba(test[["x"]])[:, 0]
    np.testing.assert_allclose(output["probability_=Yes"][test.index], expected, atol=1e-6)


def test_saved_threshold_can_be_overridden_for_one_run(model_path, data_directory, tmp_path):
    arguments = "predict", model_path, data_directory / "new.csv", "-o", tmp_path / "p"
    for options, threshold in [((), 0.2), (("--threshold", 0.4), 0.4), (("--positive", "No"), 0.2)]:
        result = run_cli_json(*arguments, *options)
        output = pd.read_csv(tmp_path / "p")
        assert (result["rule"]["threshold"], result["notes"]) == (threshold, [])
        is_flagged = output["prediction"] == "'=Yes"
        assert (is_flagged == (output["probability_=Yes"] >= threshold)).all()
    assert vacua.load(model_path).threshold_ == 0.2


def test_report_warns_if_threshold_changed_after_evaluation(model_path, tmp_path):
    model = vacua.load(model_path)
    for costs, is_changed in [((1, 4), False), ((1, 9), True)]:
        write_report(model.set_params(costs=costs), tmp_path / "r.html")
        page = (tmp_path / "r.html").read_text(encoding="utf-8")
        assert "probability threshold of 0.2:" in page
        assert ("probability threshold of 0.1:" in page) == is_changed


def test_evaluate_prints_decision_analysis(model_path, data_directory):
    arguments = "evaluate", model_path, data_directory / "new.csv"
    stdout = run_cli(*arguments).stdout
    expected_texts = [
        "Misclassifications cost",
        "average precision",
        "Confusion matrix",
        "true \\ predicted",
        "lift",
        "0.2 *",
    ]
    assert [text for text in expected_texts if text not in stdout] == []

    (target,) = run_cli_json(*arguments, "--positive", "No")["test"]["targets"]
    table = make_classification_table(200, 1)
    probabilities = vacua.load(model_path).predict_proba(table)[:, 1]
    expected = metrics.average_precision_score(table["bought"] == "No", probabilities)
    assert target["scores"]["vacua"]["average_precision"] == pytest.approx(expected)
    assert "Its classes are '=Yes', 'No'" in run_cli(*arguments, "--positive", "maybe").stderr


@pytest.mark.parametrize("rows", [slice(1), slice(3, 6)])
def test_evaluate_and_report_on_single_class(model_path, tmp_path, rows):
    table_path = tmp_path / "t.csv"
    make_classification_table(9, 2).assign(bought="No")[rows].to_csv(table_path, index=False)
    (target,) = run_cli_json("evaluate", model_path, table_path)["test"]["targets"]
    assert (target["scores"]["vacua"]["auc"], target["thresholds"]) == (None, [])
    assert "Misclassifications cost" in run_cli("evaluate", model_path, table_path).stdout
    run_cli_json("report", model_path, "--table", table_path, "--out", tmp_path / "r.html")


@pytest.mark.usefixtures("short_training")
def test_out_of_fold_file_leaves_untested_rows_empty(tmp_path):
    table = make_regression_table(41, 0).assign(day=range(41))
    table.loc[30, "yield"] = np.nan
    table.to_csv(tmp_path / "t.csv", index=False)
    options = "--target", "yield", "--time", "day", "--folds", 2, "--skip-missing-target"
    output_options = "--out", tmp_path / "m", "--out-of-fold", tmp_path / "o.parquet"
    result = run_cli_json("fit", tmp_path / "t.csv", *options, *FAST_FIT, *output_options)
    (target,) = result["test"]["targets"]

    output = pd.read_parquet(tmp_path / "o.parquet").assign(y=table["yield"]).dropna()
    assert output.index.tolist() == [*range(20, 30), *range(31, 41)]
    rmse = metrics.root_mean_squared_error(output["y"], output["prediction"])
    assert target["scores"]["vacua"]["rmse"] == pytest.approx(rmse)
    is_covered = output["y"].between(output["prediction_lower"], output["prediction_upper"])
    assert target["coverage_90"] == is_covered.mean()


def test_pure_noise_is_not_reported_as_better_than_mean(tmp_path):
    make_regression_table(40, 0)[["dose", "noise"]].to_csv(tmp_path / "t.csv", index=False)
    output_options = "--out", tmp_path / "m", "--report", tmp_path / "r.html"
    completed = run_cli("fit", tmp_path / "t.csv", "--target", "noise", *FAST_FIT, *output_options)
    for text in (completed.stdout, (tmp_path / "r.html").read_text(encoding="utf-8")):
        assert "not significantly better than the training mean" in text


@pytest.mark.usefixtures("short_training")
def test_fold_with_one_training_class_is_excluded(tmp_path):
    table_path = tmp_path / "t.csv"
    make_classification_table(20, 0).assign(bought=["Yes"] + ["No"] * 19).to_csv(table_path)
    result = run_cli_json("fit", table_path, "--target", "bought", *FAST_FIT, "-o", tmp_path / "m")
    assert result["test"]["rows"] == 16
    assert any("is excluded from the evaluation" in note for note in result["notes"])


@pytest.mark.usefixtures("short_training")
def test_two_groups_form_two_folds(tmp_path):
    make_regression_table(30, 0).to_csv(tmp_path / "t.csv", index=False)
    options = "--target", "yield", "--group", "site"
    output_options = "--out", tmp_path / "m", "--out-of-fold", tmp_path / "o.csv"
    run_cli_json("fit", tmp_path / "t.csv", *options, *FAST_FIT, *output_options)
    folds_by_site = pd.read_csv(tmp_path / "o.csv").groupby("site")["fold"].agg(set)
    assert sorted(map(list, folds_by_site)) == [[1], [2]]


@pytest.mark.parametrize("is_fitted_in_python", [False, True])
@pytest.mark.usefixtures("short_training")
def test_training_rows_are_detected(tmp_path, is_fitted_in_python):
    shops = [f"shop {k % 40}" for k in range(100)]  # enough categories for a target encoding
    table = make_regression_table(100, 0).drop(columns="id").assign(shop=shops)
    table.loc[::7, "noise"] = np.nan
    train = table[:80]
    model_path = tmp_path / "m"
    table_path = tmp_path / "t.csv"
    if is_fitted_in_python:
        model = vacua.KernelLearningRegressor(metric="scalar")
        vacua.save(model.fit(train.drop(columns="yield"), train["yield"]), model_path)
    else:
        train.to_csv(table_path, index=False)
        options = "--target", "yield", "--holdout", 0
        run_cli_json("fit", table_path, *options, *FAST_FIT, "--out", model_path)

    for first_row, expected_count in [(70, 10), (80, 0)]:
        table[first_row:].iloc[::-1, ::-1].to_csv(table_path, index=False)
        result = run_cli_json("predict", model_path, table_path, "--out", tmp_path / "p.csv")
        assert result["training_rows"] == expected_count
        for notes in (result["notes"], run_cli_json("evaluate", model_path, table_path)["notes"]):
            assert any("memorized" in note for note in notes) == bool(expected_count)


def test_replicated_inputs_raise_no_memorization_warning(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(3, size=(200, 2)), columns=["a", "b"])
    table["y"] = table["a"] + rng.normal(size=200)
    table_path = tmp_path / "t.csv"
    table[:100].to_csv(table_path, index=False)
    options = "--target", "y", "--holdout", 0
    run_cli_json("fit", table_path, *options, *FAST_FIT, "--out", tmp_path / "m")
    table[100:].to_csv(table_path, index=False)
    result = run_cli_json("predict", tmp_path / "m", table_path, "--out", tmp_path / "p.csv")
    assert (result["training_rows"], result["notes"]) == (100, [])


@pytest.mark.parametrize(
    ("name", "targets", "decision_options"),
    [
        ("classifier", ["a", "b"], ("--positive", "a", "--threshold", 0.1)),
        ("regressor", [0.5, 3], ()),
    ],
)
def test_format_1_models_work_with_every_command(tmp_path, name, targets, decision_options):
    model_path = SAVED_MODEL_DIRECTORY / f"1-{name}.vacua"
    table_path = tmp_path / "t.parquet"
    k = np.arange(1, 11)
    training_rows = {
        "size": np.exp(2 * np.sin(k)),
        "shop": [f"shop {shop_index}" for shop_index in k * k % 67],
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(k * 37 % 500, "D"),
        "y": targets * 5,
    }
    pd.DataFrame(training_rows).to_parquet(table_path)
    result = run_cli_json("predict", model_path, table_path, "--out", tmp_path / "p.csv")
    assert result["training_rows"] == 10

    options = "--target", "y", *decision_options
    (target,) = run_cli_json("evaluate", model_path, table_path, *options)["test"]["targets"]
    assert "linear model" in target["scores"]
    run_cli_json("report", model_path, "--table", table_path, *options, "-o", tmp_path / "r.html")
    assert "memorized" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [("classifier", "The accuracy on the test rows is"), ("regressor", "(MAE) of")],
)
def test_format_1_evaluation_record_is_reported(tmp_path, name, expected_text):
    model = vacua.load(SAVED_MODEL_DIRECTORY / f"1-{name}.vacua")
    evaluations = json.loads((Path(__file__).parent / "format1_evaluations.json").read_text())
    model.notes_ = {"vacua fit": {"test": evaluations[name]}}
    vacua.save(model, tmp_path / "m")
    run_cli_json("report", tmp_path / "m", "--out", tmp_path / "r.html")
    page = html.unescape((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert all(text in page for text in (expected_text, "fixed kernel", "held out at random"))
