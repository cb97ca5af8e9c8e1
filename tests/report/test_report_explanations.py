"""Explanations in the HTML report, in the output of `vacua fit`, and from `predict --explain`."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from commands import run_cli, run_cli_json

import vacua
from vacua.report.page import write_report


def read_visible_text(path):
    page = path.read_text(encoding="utf-8")
    without_markup = re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.S)
    return " ".join(html.unescape(without_markup).split())


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Insurance charges that jump at a BMI of 30, for smokers only. File row 12 is an outlier."""
    directory = tmp_path_factory.mktemp("claims")
    rng = np.random.default_rng(0)
    n = 400
    table = pd.DataFrame({"bmi": rng.uniform(18, 42, n).round(1), "age": rng.integers(18, 65, n)})
    table["=smoker"] = rng.choice(["yes", "no"], n)
    table["region"] = rng.choice(list("nesw"), n)
    smoker_effect = np.where(table["=smoker"] == "yes", np.where(table.bmi >= 30, 20000, 5000), 0)
    region_effect = np.where(table.region == "e", 3000, 0)
    charges = 200 * table.age + smoker_effect + region_effect + rng.normal(0, 500, n)
    table["charges"] = charges.round()
    table.loc[10, "charges"] = 12_345_678
    table.to_csv(directory / "t.csv", index=False)
    table[:5].to_csv(directory / "new.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def fit_result(data_directory):
    """The result of `vacua fit`. It writes the model `m` and the report `r.html`."""
    options = "--target", "charges", "--holdout", 0
    output_options = "--out", data_directory / "m", "--report", data_directory / "r.html"
    return run_cli_json("fit", data_directory / "t.csv", *options, *output_options)


def test_report_header_describes_jump_in_one_group(fit_result, data_directory):
    header, body = read_visible_text(data_directory / "r.html").split("Accuracy and calibration")
    pattern = r"smoker' is yes, .* jump of ([\d,]+) between ([\d.]+) and ([\d.]+)\. "
    jump_size, start, stop = re.search(pattern, header).groups()
    assert 7000 < int(jump_size.replace(",", "")) < 17_000
    assert 28 < float(start) <= 30.2
    assert 29.8 <= float(stop) < 32
    assert "Where it is no, the prediction changes by only" in header
    headings = "Feature importance", "Feature effects", "Interactions", "SHAP values"
    assert [heading for heading in headings if heading not in body] == []
    assert "Linear projections" not in body
    assert body.count("Predicted charges") == 3


def test_categorical_columns_have_no_length_scale(fit_result, data_directory):
    page = (data_directory / "r.html").read_text(encoding="utf-8")
    section = re.search(r'<section id="scales">.*?</section>', page, re.S)[0]
    assert set(re.findall(r"<td><bdi[^>]*>([^<]*)", section)) == {"bmi", "age"}
    first_component = section.split("<h3>")[1]
    assert ">region<" in first_component.split("varies with")[1]


def test_fit_reports_outliers_and_feature_effects(fit_result):
    assert fit_result["wild_rows"] == [{"row": 12, "values": {"charges": 12_345_678}}]
    assert any("outliers in 1 row: row 12 (12345678)" in note for note in fit_result["notes"])
    assert re.match(r"The prediction rises by [89],\d00 as 'age'", fit_result["effects"]["age"])


def test_shap_columns_sum_to_prediction(fit_result, data_directory, tmp_path):
    input_paths = data_directory / "m", data_directory / "new.csv"
    completed = run_cli("predict", "--explain", *input_paths, "--out", tmp_path / "p.csv")
    assert (completed.status, completed.stderr) == (0, "")
    output = pd.read_csv(tmp_path / "p.csv")
    shap_values = output.filter(regex=r"reason_\d_effect")
    totals = output.average + shap_values.sum(axis=1) + output.other_effects
    assert totals.to_numpy() == pytest.approx(output.prediction.to_numpy())
    assert (np.diff(shap_values.abs(), axis=1) <= 0).all()
    reason_codes = set(output.filter(regex=r"reason_\d$").stack())
    assert "'=smoker = yes" in reason_codes  # the apostrophe keeps it from being a formula
    assert f"bmi = {output.bmi[0]:g}" in reason_codes


def test_predict_explains_predicted_or_positive_class(tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 2)), columns=["u", "v"])
    y = np.array(["a", "b", "c"])[np.digitize(X.u, [-0.5, 0.5])]
    vacua.save(vacua.KernelLearningClassifier(metric="diagonal").fit(X, y), tmp_path / "m")
    pd.DataFrame({"u": [-1, 0, 1], "v": 0}).to_csv(tmp_path / "new.csv", index=False)
    output_path = tmp_path / "p.pq"
    arguments = "predict", tmp_path / "m", tmp_path / "new.csv", "--explain", "--out", output_path
    for options, expected_classes in [([], ["a", "b", "c"]), (["--positive", "c"], ["c"] * 3)]:
        assert run_cli(*arguments, *options).status == 0
        output = pd.read_parquet(output_path)
        assert output.explained_class.tolist() == expected_classes
        totals = output.average + output.filter(like="effect").sum(axis=1)
        expected = [output[f"probability_{label}"][i] for i, label in enumerate(expected_classes)]
        assert totals.tolist() == pytest.approx(expected)
        assert output.reason_1.tolist() == ["u = -1", "u = 0", "u = 1"]


@pytest.mark.parametrize(("column_count", "has_formula"), [(3, True), (16, False)])
@pytest.mark.usefixtures("short_training")
def test_only_short_direction_gets_formula(tmp_path, column_count, has_formula):
    X = np.random.default_rng(0).normal(size=(300, column_count))
    y = np.tanh(X.sum(axis=1) / column_count**0.5)
    write_report(vacua.KernelLearningRegressor(metric=1).fit(X, y), tmp_path / "r.html")
    text = read_visible_text(tmp_path / "r.html")
    assert "Linear projections" in text
    assert ("Direction 1" in text) == has_formula
    assert ("Many columns contribute" in text) != has_formula


def test_report_on_free_text_and_missing_targets(tmp_path):
    rng = np.random.default_rng(0)
    vocabulary = ["red", "green", "fast", "slow", "car", "boat", "old"]
    X = pd.DataFrame({"note": [" ".join(rng.choice(vocabulary, 3)) for _ in range(160)]})
    X["x"] = rng.normal(size=160)
    y = pd.DataFrame({"u": X.note.str.contains("red") + X.x / 9, "v": np.sin(X.x)})
    is_labeled = (np.arange(120) % 5)[:, None] != [0, 1]
    model = vacua.KernelLearningRegressor(time_budget=0.5).fit(X[:120], y[:120].where(is_labeled))
    write_report(model, tmp_path / "r.html", X[120:], y[120:])
    text = read_visible_text(tmp_path / "r.html")
    assert re.search(r"prediction of 'u' varies by [\d.]+ with 'note', whose values are too", text)
    assert not any(note in text for note in set(X.note[:120]) - set(X.note[120:]))
    assert not re.search(r"\bnan\b|words \d|target mean", text)
