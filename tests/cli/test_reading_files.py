"""How commands parse new files with the conventions stored from the training file."""

import numpy as np
import pandas as pd
import pytest
from commands import run_cli_json

import vacua
from vacua.cli import inputs
from vacua.cli.arguments import build_parser

ROW_COUNT = 24
TRAINING_TABLE = pd.DataFrame(
    {
        "grade": ["Good", "Average", "Poor"] * 8,
        "ion": ["K", "Ca"] * 12,
        "born": [f"4/24/{30 + 2 * i}" for i in range(ROW_COUNT)],
        "finish": ["58:30", "1:02:15", "45:00", "1:10:00"] * 6,
        "pool": ["yes"] + [""] * (ROW_COUNT - 1),
        "y": np.sin(np.arange(ROW_COUNT)).round(3),
    }
)
NEW_CSV = "grade,ion,born,finish,pool\nGood,Na,4/24/50,30:30,\nAverage,K,4/24/31,1:00:30,yes\n"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reading")
    (directory / "new.csv").write_text(NEW_CSV)
    # The latest row is in the test set, and has the only value in the column "pool".
    TRAINING_TABLE.assign(at=np.arange(ROW_COUNT)[::-1]).to_csv(directory / "t.csv", index=False)
    options = "--target y --first-year 1930 --clock m:ss --metric scalar --time at --drop at"
    run_cli_json("fit", directory / "t.csv", *options.split(), "-o", directory / "m")
    return directory


def parse_inputs(model, path):
    """Return the rows of a small file as `vacua predict` parses them."""
    options = build_parser().parse_args(["predict", "m", str(path)])
    _, batches = inputs.create_input_reader(model, options).stream_batches(path)
    ((_, X, _),) = batches
    return X


def test_model_stores_parsing_conventions(data_directory):
    X = parse_inputs(vacua.load(data_directory / "m"), data_directory / "new.csv")
    assert X.born.dt.year.tolist() == [1950, 1931]
    assert X.finish.tolist() == [30.5, 60.5]
    assert X.ion.tolist() == ["Na", "K"]


def test_format_1_record_keeps_its_parsing_conventions(data_directory):
    model = vacua.load(data_directory / "m")
    fit_record = model.notes_["vacua fit"]
    del fit_record["first_year"]
    fit_record["units"] = {"finish": "hours, from h:mm"}
    X = parse_inputs(model, data_directory / "new.csv")
    assert X.born.dt.year.tolist() == [2050, 2031]
    assert X.finish.tolist() == [30.5, 3630 / 3600]
    assert X.ion.tolist() == [None, "K"]


@pytest.mark.parametrize("label", ["Average", "Total"])
def test_predict_keeps_last_row_labeled_like_totals(data_directory, tmp_path, label):
    table_path = tmp_path / "new.csv"
    output_path = tmp_path / "out.csv"
    grades = ["Good", "Poor", "Good", label]
    TRAINING_TABLE[:4].assign(grade=grades).to_csv(table_path, index=False)
    result = run_cli_json("predict", data_directory / "m", table_path, "-o", output_path)
    assert result["rows"] == 4
    assert pd.read_csv(output_path).grade.tolist() == grades
