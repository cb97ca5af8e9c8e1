"""A table gives one model through `vacua fit` and through `pandas.read_csv`, or both refuse it."""

import numpy as np
import pandas as pd
import pytest
from commands import run_cli_json

import vacua
from vacua.cli.arguments import build_parser
from vacua.cli.inputs import read_training_table
from vacua.preprocessing.schema import Schema

# Both warn of merged spellings and of mixed columns.
pytestmark = pytest.mark.filterwarnings("ignore:(In c|C)olumn:UserWarning")

ROW_COUNT = 30
SWAP_MARKS = str.maketrans(",.", ".,")
NUMBER_FORMATS = [
    lambda x: f"{x:.2f}",
    lambda x: f"{x:,.2f}",
    lambda x: f"{x:,.0f}",
    lambda x: f"{x:,.2f}".translate(SWAP_MARKS),
    lambda x: f"{x:,.1f}".replace(",", "\u202f").replace("-", "−"),
    lambda x: f"{'-' if x < 0 else ''}${abs(x):,.0f}",
    lambda x: f"(€{-x:,.2f})" if x < 0 else f"€{x:,.2f}",
    lambda x: f"{x:.2f} kg".translate(SWAP_MARKS),
    lambda x: f"{x:.1f} {'kg' if x > 0 else 'g'}",
    lambda x: f"{x / 100:.1f}%",
]
DATE_FORMATS = [
    *("%Y-%m-%d", "%Y-%m", "%Y/%m/%d", "%m/%d/%Y", "%d/%m/%Y %H:%M", "%d.%m.%Y", "%m/%d/%y"),
    *("%y-%m-%d", "%d %b %Y", "%B %d, %Y", "%Y-%m-%d %H:%M:%S%z", "%H:%M", "%I:%M:%S %p"),
]
VOCABULARIES = [
    ["Oslo", "OSLO", " Oslo", "São Paulo", "New  York", "New York"],
    ["AA", "Aa", "aa"],
    ["K", "Na", "Ca"],
    ["True", "False"],
    ["yes", "no"],
    ["0", "1", "2", "3+"],
    ["2WD", "4WD"],
    ["1", "2", "3", "2,3", "1,2"],
]


def generate_numbers(rng):
    format_number = rng.choice(NUMBER_FORMATS)
    return [format_number(x) for x in rng.uniform(-3000, 9000, ROW_COUNT)]


def generate_dates(rng):
    start = pd.Timestamp(int(rng.choice([1955, 1995, 2023])), 3, 1, tz="Europe/Berlin")
    minutes = rng.integers(1440 * rng.choice([9, 3000]), size=ROW_COUNT)
    date_format = str(rng.choice(DATE_FORMATS))
    return (start + pd.to_timedelta(minutes, "min")).strftime(date_format).tolist()


def generate_categories(rng):
    return rng.choice(VOCABULARIES[rng.integers(len(VOCABULARIES))], ROW_COUNT).tolist()


def write_table(seed, path):
    """Write a few columns in random spellings, with missing values and at times a stray word."""
    rng = np.random.default_rng(seed)
    columns = {}
    for name in "abc"[: rng.integers(1, 4)]:
        cells = rng.choice([generate_numbers, generate_dates, generate_categories])(rng)
        for index in rng.integers(ROW_COUNT, size=rng.integers(3)):
            cells[index] = rng.choice(["", "NA", "n/a", "?", "-", "unknown", "#N/A", "broken"])
        columns[name] = cells
    y = 7 * rng.permutation(ROW_COUNT)
    pd.DataFrame(columns).assign(y=y).to_csv(path, index=False)


def parse_inputs(read_inputs):
    """Return the kinds, categories and values that a fit takes, or the start of an error."""
    try:
        X = read_inputs()
        schema = Schema.from_table(X)
    except ValueError as error:
        return str(error)[: len("Column 'a'")]
    columns = [(column.name, column.kind, column.categories) for column in schema.columns]
    return columns, np.nan_to_num(schema.parse_table(X), nan=np.inf).tolist()


def test_command_line_and_python_parse_equal_inputs_or_refuse_the_same_column(tmp_path):
    path = tmp_path / "t.csv"
    options = build_parser().parse_args(["fit", str(path), "--target", "y"])
    refusal_count = 0
    for seed in range(100):
        write_table(seed, path)
        expected = parse_inputs(lambda: read_training_table(options).X)
        actual = parse_inputs(lambda: pd.read_csv(path).drop(columns="y"))
        assert actual == expected, seed
        refusal_count += isinstance(expected, str)
    assert 10 < refusal_count < 50


@pytest.mark.parametrize("seed", [1, 10])
def test_command_line_and_python_fit_the_same_model(tmp_path, seed):
    path = tmp_path / "t.csv"
    write_table(seed, path)
    run_cli_json("fit", path, "--target", "y", "--holdout", "0", "--out", tmp_path / "command")
    frame = pd.read_csv(path)
    model = vacua.KernelLearningRegressor().fit(frame.drop(columns="y"), frame.y)
    vacua.save(model, tmp_path / "python")
    for name in ("command", "python"):
        run_cli_json("predict", tmp_path / name, path, "--out", tmp_path / "p.csv")
        actual = pd.read_csv(tmp_path / "p.csv").prediction
        np.testing.assert_allclose(actual, model.predict(frame), rtol=1e-12)
        np.testing.assert_allclose(vacua.load(tmp_path / name).predict(frame), actual, rtol=1e-12)


def test_target_is_parsed_too_and_shows_the_decimal_mark():
    X = pd.DataFrame({"x": ["900", "1,000", "1,100", "1,200"]})
    model = vacua.KernelLearningRegressor(metric="scalar").fit(X, ["5%", "6%", "7%", "8.5%"])
    assert sorted(model.dataset_.raw_rows[:, 0]) == [900, 1000, 1100, 1200]
    assert sorted(model.dataset_.y[:, 0]) == [0.05, 0.06, 0.07, 0.085]
