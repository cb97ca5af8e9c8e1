"""A regression model from `vacua fit`, with its training and test files."""

import pytest
from commands import make_regression_table, run_cli_json


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """A directory with `train.csv` and `new.csv`. `fit_result` adds the model `m`."""
    directory = tmp_path_factory.mktemp("commands")
    make_regression_table(150, 0).to_csv(directory / "train.csv", index=False)
    make_regression_table(200, 1).to_csv(directory / "new.csv", index=False)
    return directory


@pytest.fixture(scope="session")
def fit_result(data_directory):
    table_path = data_directory / "train.csv"
    return run_cli_json("fit", table_path, "--target", "yield", "--out", data_directory / "m")


@pytest.fixture
def model_path(fit_result, data_directory):
    return data_directory / "m"
