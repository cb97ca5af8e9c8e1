"""The class that `vacua predict --explain` explains."""

import numpy as np
import pandas as pd
import pytest
from commands import run_cli_json


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with a table whose rare class, "churned", sorts first."""
    directory = tmp_path_factory.mktemp("reason_codes")
    x, noise = np.random.default_rng(0).normal(size=(2, 80))
    table = pd.DataFrame({"x": x, "status": np.where(x + noise / 2 > 0.9, "churned", "stayed")})
    table.to_csv(directory / "train.csv", index=False)
    pd.DataFrame({"x": [-1.5, 2.0]}).to_csv(directory / "new.csv", index=False)
    return directory


def fit_model(directory, *options):
    table = directory / "train.csv"
    return run_cli_json("fit", table, "--target", "status", "--out", directory / "model", *options)


def explain_rows(directory, *options):
    output_path = directory / "out.csv"
    inputs = directory / "model", directory / "new.csv"
    run_cli_json("predict", *inputs, "--explain", "--out", output_path, *options)
    return pd.read_csv(output_path)


def test_predict_explains_the_class_that_fit_evaluated(directory):
    assert fit_model(directory)["test"]["targets"][0]["positive"]["class"] == "churned"
    rows = explain_rows(directory)
    assert rows["explained_class"].tolist() == ["churned", "churned"]
    assert np.sign(rows["reason_1_effect"]).tolist() == [-1, 1]

    rows = explain_rows(directory, "--positive", "stayed")
    assert rows["explained_class"].tolist() == ["stayed", "stayed"]
    assert np.sign(rows["reason_1_effect"]).tolist() == [1, -1]


def test_rare_class_is_explained_without_an_evaluation(directory):
    fit_model(directory, "--holdout", 0, "--metric", "scalar")
    assert explain_rows(directory)["explained_class"].tolist() == ["churned", "churned"]
