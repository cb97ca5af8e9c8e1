"""`vacua suggest`, and the commands on an updated model."""

import numpy as np
import pandas as pd
import pytest
from commands import make_regression_table, run_cli, run_cli_json

import vacua


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("suggest")
    make_regression_table(30, 0).drop(columns="id").to_csv(directory / "runs.csv", index=False)
    candidates = make_regression_table(200, 1).drop(columns="yield")
    candidates.assign(id="=" + candidates.id).to_csv(directory / "candidates.csv", index=False)
    options = "--target", "yield", "--holdout", 0.3
    run_cli_json("fit", directory / "runs.csv", *options, "-o", directory / "m")
    return directory


def test_suggestions_match_library_and_formulas_are_escaped(data_directory):
    model_path = data_directory / "m"
    candidates_path = data_directory / "candidates.csv"
    arguments = "suggest", model_path, candidates_path, "--count", 3, "--goal", "min"
    suggestions = run_cli_json(*arguments, "--out", data_directory / "next.csv")["suggestions"]
    output = pd.read_csv(data_directory / "next.csv")

    model = vacua.load(model_path)
    candidates = pd.read_csv(candidates_path)
    indices = model.suggest(candidates, 3, "min")
    assert [suggestion["position"] for suggestion in suggestions] == indices.tolist()
    row_numbers = [suggestion["row"] for suggestion in suggestions]
    assert row_numbers == output.row.tolist() == (indices + 2).tolist()
    assert output.id.tolist() == ("'" + candidates.id[indices]).tolist()
    np.testing.assert_allclose(output.prediction, model.predict(candidates.iloc[indices]))
    assert candidates.id[indices[0]] in run_cli(*arguments).stdout


def test_errors_name_their_cause(data_directory):
    candidates_path = data_directory / "candidates.csv"
    empty_path = data_directory / "empty.csv"
    empty_path.write_text("dose,site,noise\n")
    for arguments, expected_message in [
        ((empty_path,), "empty.csv has no rows"),
        ((candidates_path, "--count", 201), "201 rows from 200 candidates"),
        ((candidates_path, "--target", "cost"), "not 'cost'"),
        ((candidates_path, "--out", candidates_path), "overwrite"),
    ]:
        completed = run_cli("suggest", data_directory / "m", *arguments)
        assert completed.status == 1
        assert expected_message in completed.stderr


def test_update_drops_evaluation_and_records_new_rows(data_directory, tmp_path):
    model = vacua.load(data_directory / "m")
    new_rows = make_regression_table(10, 2)
    assert model.notes_["vacua fit"]["test"]
    vacua.save(model.update(new_rows, new_rows["yield"]), tmp_path / "updated")
    assert "test" not in model.notes_["vacua fit"]
    assert model.notes_["vacua fit"]["targets"] == ["yield"]

    table_path = tmp_path / "new.csv"
    new_rows.to_csv(table_path, index=False)
    result = run_cli_json("predict", tmp_path / "updated", table_path, "-o", tmp_path / "p.csv")
    assert result["training_rows"] == 10
