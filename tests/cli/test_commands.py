"""End-to-end tests of the commands on small tables."""

import contextlib
import errno
import os
import signal

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from commands import make_regression_table, run_cli, run_cli_json
from sklearn import metrics

import vacua


def get_model_scores(result):
    """Return the model's metrics for the first target in a command's JSON result."""
    return result["test"]["targets"][0]["scores"]["vacua"]


def test_fit_reports_columns_importances_and_metrics(fit_result):
    assert fit_result["task"] == "regression"
    assert fit_result["rows"] == fit_result["test"]["rows"] == 150
    kinds = {column["name"]: column["kind"] for column in fit_result["columns"]}
    assert kinds == {"dose": "number", "site": "text", "noise": "number"}
    assert fit_result["left_out"] == {"id": "an identifier"}
    assert set(list(fit_result["importances"])[:2]) == {"dose", "site"}
    scores_by_model = fit_result["test"]["targets"][0]["scores"]
    rmse = {name: scores["rmse"] for name, scores in scores_by_model.items()}
    assert 0.05 < rmse["vacua"] < 0.2
    assert rmse["vacua"] < rmse["fixed kernel"] < 1.2 * rmse["training mean"]
    assert 0.5 < rmse["linear model"] < rmse["training mean"]


def test_csv_dialect_does_not_change_predictions(model_path, data_directory, tmp_path):
    table = make_regression_table(150, 0).rename(columns=str.upper)
    table["SITE"] = table["SITE"].str.swapcase() + " "
    text = "\ufeffTrial 7\n\n" + table.to_csv(index=False, sep=";", decimal=",") + ";;;;\n"
    table_path = tmp_path / "t.csv"
    table_path.write_bytes(text.replace("\n", "\r\n").encode())
    run_cli_json("fit", table_path, "--target", "yield", "--holdout", 0, "-o", tmp_path / "m")
    for path, output_name in ((model_path, "a.csv"), (tmp_path / "m", "b.csv")):
        run_cli_json("predict", path, data_directory / "new.csv", "--out", tmp_path / output_name)
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()


def test_predict_streams_and_preserves_rows_and_columns(model_path, tmp_path, monkeypatch):
    table = make_regression_table(300, 2).assign(prediction="old").iloc[:, ::-1]
    table.loc[7, "dose"] = 1e6
    table.loc[[20, 250], "site"] = "east"
    table_path = tmp_path / "new.csv"
    table.to_csv(table_path, index=False)
    batch_sizes = []
    write_csv = pyarrow.csv.write_csv

    def record_batch_size(batch, *arguments, **options):
        batch_sizes.append(len(batch))
        write_csv(batch, *arguments, **options)

    monkeypatch.setattr("vacua.io.delimited._BLOCK_BYTES", 2000)
    monkeypatch.setattr(pyarrow.csv, "write_csv", record_batch_size)
    output_path = tmp_path / "p.csv"
    result = run_cli_json("predict", model_path, table_path, "--level", 0.8, "-o", output_path)
    assert 0 < max(batch_sizes) < 100

    output = pd.read_csv(output_path, dtype={"id": str})
    model = vacua.load(model_path)
    pd.testing.assert_frame_equal(output.iloc[:, :6].set_axis(table.columns, axis=1), table)
    np.testing.assert_allclose(output["prediction"], model.predict(table), atol=1e-6)
    bounds = output[["prediction_lower", "prediction_upper"]]
    np.testing.assert_allclose(bounds, model.predict_interval(table, 0.8), atol=1e-6)
    (note,) = result["notes"]
    assert all(text in note for text in ("'site'", "categor", "'east'"))
    assert output["far_from_training"][7]
    assert result["far_rows"] == output["far_from_training"].sum() < 20


def test_evaluate_matches_scikit_learn_and_detects_training_rows(model_path, data_directory):
    result = run_cli_json("evaluate", model_path, data_directory / "new.csv")
    table = make_regression_table(200, 1)
    y_true = table["yield"]
    y_predicted = vacua.load(model_path).predict(table)
    expected = {
        "rmse": metrics.root_mean_squared_error(y_true, y_predicted),
        "mae": metrics.mean_absolute_error(y_true, y_predicted),
        "r2": metrics.r2_score(y_true, y_predicted),
    }
    scores = get_model_scores(result)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    assert (result["test"]["seen"], result["test"]["memorised"]) == (0, False)
    stdout = run_cli("evaluate", model_path, data_directory / "train.csv").stdout
    assert "100% of the test rows were in" in stdout
    standard_terms = "mean absolute error (MAE)", "confidence interval", "prediction interval"
    assert [term for term in standard_terms if term not in stdout] == []


@pytest.mark.usefixtures("short_training")
def test_markup_and_formulas_in_names_stay_literal(tmp_path):
    table = make_regression_table(80, 0).rename(columns={"dose": "[bold]$d$\x1b[31m量"})
    table["yield"] = np.where(table["yield"] > 0.5, "=high", "<low>")
    table_path = tmp_path / "t.parquet"
    table.to_parquet(table_path)
    stdout = run_cli("fit", table_path, "--target", "yield", "--out", tmp_path / "m").stdout
    assert "classification" in stdout
    assert "[bold]$d$\\x1b[31m量" in stdout
    assert "\x1b" not in stdout

    run_cli_json("predict", tmp_path / "m", table_path, "--out", tmp_path / "p.csv")
    output = pd.read_csv(tmp_path / "p.csv")
    assert set(output["prediction"]) == set(output["yield"]) == {"'=high", "<low>"}
    probabilities = output[["probability_<low>", "probability_=high"]].to_numpy()
    scores = get_model_scores(run_cli_json("evaluate", tmp_path / "m", table_path))
    assert scores["accuracy"] == (output["prediction"] == output["yield"]).mean()
    expected_log_loss = metrics.log_loss(table["yield"], probabilities)
    assert scores["log_loss"] == pytest.approx(expected_log_loss, abs=1e-6)


@pytest.mark.usefixtures("short_training")
def test_multiple_targets_with_groups_and_time_budget(tmp_path, monkeypatch):
    table = make_regression_table(60, 0)
    table = table.assign(batch=np.arange(60) // 6, twice=2 * table["yield"])
    table_path = tmp_path / "t.csv"
    table.to_csv(table_path, index=False)
    time_budgets = []
    group_counts = []
    fit = vacua.KernelLearningRegressor.fit

    def record_fit(model, X, y, *, groups, **options):
        time_budgets.append(model.time_budget)
        group_counts.append(len(set(groups)))
        return fit(model, X, y, groups=groups, **options)

    monkeypatch.setattr(vacua.KernelLearningRegressor, "fit", record_fit)
    options = "--target", "yield", "--target", "twice", "--group", "batch", "--time-budget", 0.5
    result = run_cli_json("fit", table_path, *options, "-o", tmp_path / "m")
    assert (result["test"]["split"], result["left_out"]["batch"]) == ("group", "the group")
    assert group_counts == [8] * 5 + [10]
    assert all(0 < time_budget <= 0.5 for time_budget in time_budgets)

    run_cli_json("predict", tmp_path / "m", table_path, "--out", tmp_path / "p.parquet")
    output = pd.read_parquet(tmp_path / "p.parquet")
    np.testing.assert_allclose(
        output["prediction_twice"], 2 * output["prediction_yield"], atol=1e-4
    )
    assert (output["prediction_twice_lower"] < output["prediction_twice_upper"]).all()


@pytest.mark.usefixtures("short_training")
def test_time_split_with_class_unseen_in_training(tmp_path):
    table = make_regression_table(50, 0).assign(day=pd.date_range("2024-01-01", periods=50))
    table["yield"] = ["a", "b"] * 24 + ["late"] * 2
    table[::-1].to_excel(tmp_path / "t.xlsx", index=False)
    options = "--target", "yield", "--time", "day", "--holdout", 0.2
    result = run_cli_json("fit", tmp_path / "t.xlsx", *options, "--out", tmp_path / "m")
    assert (result["test"]["split"], result["test"]["rows"]) == ("time", 10)
    assert get_model_scores(result)["accuracy"] <= 0.8
    assert any("'late' is new" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("row_count", "constant", "expected_text"),
    [(2, None, "untested"), (30, 1.5, "No column helps")],
)
@pytest.mark.usefixtures("short_training")
def test_report_on_two_rows_or_constant_target(tmp_path, row_count, constant, expected_text):
    table = make_regression_table(row_count, 0)
    table.assign(y=constant or table["yield"]).to_csv(tmp_path / "t.csv", index=False)
    output_options = "-o", tmp_path / "m", "--report", tmp_path / "r.html"
    completed = run_cli("fit", tmp_path / "t.csv", "--target", "y", *output_options)
    assert (completed.status, completed.stderr) == (0, "")
    assert expected_text in completed.stdout


def test_text_option_keeps_dates_categorical(tmp_path):
    wave = np.arange(12) % 3
    table = pd.DataFrame({"wave": [f"2024-01-0{k + 1}" for k in wave], "y": wave / 3})
    table.to_csv(tmp_path / "t.csv", index=False)
    options = "--target", "y", "--text", "wave", "--holdout", "0", "--metric", "scalar"
    run_cli_json("fit", tmp_path / "t.csv", *options, "--out", tmp_path / "m")
    assert vacua.load(tmp_path / "m").encoder_.columns[0].kind == "text"


def test_model_fitted_on_array_matches_columns_by_position(tmp_path):
    X = np.random.default_rng(0).normal(size=(40, 2))
    model = vacua.KernelLearningClassifier(metric="scalar").fit(X, (X[:, 0] > 0) + 1)
    vacua.save(model, tmp_path / "m")
    table = pd.DataFrame(X, columns=["a", "b"])
    table.to_csv(tmp_path / "t.csv", index=False)
    run_cli_json("predict", tmp_path / "m", tmp_path / "t.csv", "--out", tmp_path / "p.csv")
    assert pd.read_csv(tmp_path / "p.csv")["prediction"].tolist() == model.predict(X).tolist()

    table.assign(y=model.predict(X).astype(float)).to_csv(tmp_path / "t.csv", index=False)
    result = run_cli_json("evaluate", tmp_path / "m", tmp_path / "t.csv", "--target", "y")
    assert get_model_scores(result)["accuracy"] == 1


def test_length_scales_are_in_column_units(data_directory):
    options = "--target", "yield", "--drop", "site", "--drop", "noise"
    best_scale = run_cli_json("scales", data_directory / "train.csv", *options)["scales"][0]
    length_scales = {column["name"]: column["length"] for column in best_scale["columns"]}
    assert 300 < length_scales["dose"] < 2000  # the sine has a period of 3,142


def test_demo_prints_summary_and_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    completed = run_cli("demo", "wine")
    expected_texts = "held out", "linear model", "Calibration", "Feature importance"
    assert all(text in completed.stdout for text in expected_texts)
    assert (completed.status, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("fit absent.csv --target yield", "absent.csv does not exist"),
        ("fit train.csv --target yeild", "Did you mean 'yield'"),
        ("fit train.csv --target site --task regression", "'site' holds classes"),
        ("fit train.csv --target yield --time site", "'site' must hold dates or numbers"),
        ("fit train.csv --target yield --drop yield", "'yield' is the target"),
        ("fit train.csv --target yield --holdout 2", "--holdout: must be from 0 to 0.9"),
        ("fit train.csv --target yield --out absent/m", "does not exist"),
        ("fit train.csv", "--target"),
        ("fit train.csv --target yield --folds 1", "--folds: must be an integer of at least 2"),
        ("fit train.csv --target yield --folds 151", "can be split into 150"),
        ("fit train.csv --target yield --folds 3 --group site", "more groups than the table has"),
        ("fit train.csv --target yield --folds 3 --holdout 0.1", "not allowed with"),
        ("fit train.csv --target yield --holdout 0 --out-of-fold o.csv", "needs the evaluation"),
        ("fit train.csv --target yield --out-of-fold train.csv", "would overwrite train.csv"),
        ("fit train.csv --target yield --out-of-fold o.xlsx", ".parquet"),
        ("fit train.csv --target yield --positive 1", "the task is regression"),
        ("fit train.csv --target site --positive east", "'east', which is not a class"),
        ("fit train.csv --target site --false-negative-cost 5", "needs --positive CLASS"),
        ("fit train.csv --target site --false-negative-cost 0", "must be a positive number"),
        ("fit train.csv --target site --positive north --threshold 2", "from 0 to 1"),
        (
            "fit train.csv --target site --positive north --threshold 0.2 --false-positive-cost 2",
            "either them or --threshold",
        ),
        ("predict m new.csv --threshold 0.2", "the task is regression"),
        ("report m --positive north", "need --table"),
        ("fit train.csv --target yield --out ./train.csv", "would overwrite train.csv"),
        ("fit train.csv --target yield --out a --report a", "would overwrite a"),
        ("predict m new.csv --out new.csv", "would overwrite new.csv"),
        ("predict m new.csv --out linked.csv", "would overwrite new.csv"),
        ("demo wine --out .", "wine.csv holds other data"),
        ("report m --out m", "would overwrite m"),
        ("predict m incomplete.csv", "no column 'site', 'noise'"),
        ("predict m malformed.csv", "'dose' must hold numbers, but row 3 has 'high\\x1b'"),
        ("predict m new.csv --out p.xlsx", ".parquet"),
        ("predict train.csv new.csv", "train.csv"),
        ("predict absent new.csv", "absent"),
        ("evaluate m malformed.csv", "no column 'yield'"),
    ],
)
def test_invalid_input_prints_one_line_and_modifies_no_file(
    model_path, data_directory, monkeypatch, command, expected_message
):
    monkeypatch.chdir(data_directory)
    (data_directory / "wine.csv").write_text("user data")
    (data_directory / "incomplete.csv").write_text("dose\n1\n")
    (data_directory / "malformed.csv").write_text("dose,site,noise\n1,north,2\nhigh\x1b,north,2\n")
    with contextlib.suppress(FileExistsError):
        (data_directory / "linked.csv").hardlink_to("new.csv")
    original_contents = {path: path.read_bytes() for path in data_directory.iterdir()}
    completed = run_cli(*command.split())
    assert completed.status in (1, 2)
    assert (completed.stdout, completed.stderr.count("\n")) == ("", 1)
    assert expected_message in completed.stderr
    assert {path: path.read_bytes() for path in data_directory.iterdir()} == original_contents


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("inject_failure", "expected_status", "expected_message"),
    [
        (lambda *_: signal.raise_signal(signal.SIGINT), 130, "interrupted"),
        (lambda *_: signal.raise_signal(signal.SIGTERM), 130, "interrupted"),
        (raise_disk_full, 1, "p.csv: No space left"),
    ],
)
def test_failed_write_preserves_previous_output(
    model_path,
    data_directory,
    tmp_path,
    monkeypatch,
    inject_failure,
    expected_status,
    expected_message,
):
    output_path = tmp_path / "p.csv"
    output_path.write_text("previous")
    monkeypatch.setattr(pyarrow.csv, "write_csv", inject_failure)
    # A background process ignores SIGINT, so install the default handler.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    completed = run_cli("predict", model_path, data_directory / "new.csv", "--out", output_path)
    signal.signal(signal.SIGINT, previous_handler)
    assert completed.status == expected_status
    assert expected_message in completed.stderr
    assert list(tmp_path.iterdir()) == [output_path]
    assert output_path.read_text() == "previous"


@pytest.mark.usefixtures("short_training")
def test_free_text_and_missing_targets_work_in_every_command(tmp_path):
    rng = np.random.default_rng(0)
    vocabulary = ["red", "green", "old", "new", "tea", "wine", "cake"]
    table = pd.DataFrame({"note": [" ".join(rng.choice(vocabulary, 5)) for _ in range(150)]})
    table["x"] = rng.normal(size=150)
    table["a"] = table.note.str.contains("tea") + rng.normal(size=150) / 10
    table["b"] = 2 * table.x + rng.normal(size=150) / 10
    table.to_csv(tmp_path / "complete.csv", index=False)
    table.loc[:29, "a"] = np.nan
    table.loc[30:69, "b"] = np.nan
    table.to_csv(tmp_path / "train.csv", index=False)

    options = "--holdout", "0.3", "--out", tmp_path / "m", "--report", tmp_path / "r.html"
    result = run_cli_json("fit", tmp_path / "train.csv", "--target", "a", "--target", "b", *options)
    assert (result["rows"], result["left_out"]) == (150, {})
    assert any("free text" in note for note in result["notes"])
    r2_scores = [target["scores"]["vacua"]["r2"] for target in result["test"]["targets"]]
    assert len(r2_scores) == 2
    assert min(r2_scores) > 0.5
    result = run_cli_json("evaluate", tmp_path / "m", tmp_path / "complete.csv")
    assert len(result["test"]["targets"]) == 2
