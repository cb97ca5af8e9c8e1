"""Each variant of a file gives the same table as the clean one, or an error with its cause."""

import gzip
import re
import unicodedata
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest

from vacua.io.model_inputs import ModelInputReader
from vacua.io.reading import ColumnRoles, FileOptions, read_training_file
from vacua.preprocessing.cell_formats import CellFormat
from vacua.preprocessing.columns import Column

ROW_COUNT = 30
_rng = np.random.default_rng(0)
CLEAN_FRAME = pd.DataFrame(
    {
        "when": pd.date_range("2024-01-03", periods=ROW_COUNT, freq="5D").astype("datetime64[us]"),
        "city": np.resize(["Oslo", "São Paulo", "New York"], ROW_COUNT),
        "income": _rng.integers(500, 3_000_000, ROW_COUNT).astype(float),
        "temp": np.where(
            np.arange(ROW_COUNT) % 11 == 4, np.nan, _rng.normal(0, 10, ROW_COUNT).round(2)
        ),
        "price": _rng.uniform(100, 9000, ROW_COUNT).round(2),
    }
)
CSV = CLEAN_FRAME.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CSV.split("\n", 1)


def format_csv(sep=",", **formatters):
    """Return the clean table as CSV, with the named columns formatted by these functions."""
    formatted_columns = {
        name: CLEAN_FRAME[name].map(formatter, na_action="ignore")
        for name, formatter in formatters.items()
    }
    return CLEAN_FRAME.assign(**formatted_columns).to_csv(index=False, sep=sep)


def format_german(x):
    return f"{x:,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def read_training(tmp_path):
    def read_text(text, /, target="price", name="t.csv", options=None, **roles):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_training_file(
            path, ColumnRoles([target], **roles), FileOptions(**options or {})
        )

    return read_text


def assert_matches_clean_frame(table):
    frame = table.X.join(table.y).rename(columns=str.lower)
    pd.testing.assert_frame_equal(frame, CLEAN_FRAME.astype({"city": object}), check_exact=True)


def make_column_csv(*cells, sep=","):
    """Return a CSV file whose column x holds `cells`."""
    return f"x{sep}price\n" + "".join(f'"{cell}"{sep}{i * i % 7}\n' for i, cell in enumerate(cells))


EQUIVALENT_FILES = {
    "clean": CSV,
    "byte-order mark": "\ufeff" + CSV,
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "tabs": format_csv("\t"),
    "bars": format_csv("|"),
    "decimal commas": CLEAN_FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": CLEAN_FRAME.to_csv(index=False, decimal=","),
    "thousands points": format_csv(
        ";", income=lambda x: format_german(x)[:-3], price=format_german, temp=format_german
    ),
    "thousands commas": format_csv(income="{:,.0f}".format, price="{:,.2f}".format),
    "thousands spaces": format_csv(income=lambda x: f"{x:,.0f}".replace(",", "\u202f")),
    "Swiss thousands": format_csv(income=lambda x: f"{x:,.0f}".replace(",", "’")),
    "money": format_csv(price="${:,.2f}".format, income="{:.0f} €".format),
    "currency codes": format_csv(price="EUR {}".format),
    "units": format_csv(temp="{} °C".format),
    "accountants' negatives": format_csv(temp=lambda x: f"({-x})" if x < 0 else x),
    "typographic minus": format_csv(temp=lambda x: str(x).replace("-", "−")),
    "exponents": format_csv(temp="{:.6E}".format),
    "title": "Prices, 2024\n\n" + CSV,
    "title that is the target": "price,,,,\n,,,,\n" + CSV,
    "title on two lines": '"Prices\nin 2024"\nExported:,today\n' + CSV,
    "separator line": "sep=;\n" + format_csv(";"),
    "group names": "Place,,Measured,,\n" + CSV,
    "units row": f"{HEADER}\n,,EUR,°C,EUR\n{BODY}",
    "totals": CSV + "Total,,1,2,3\nAverage,,1,2,3\n",
    "unlabeled totals": CSV
    + f",,{CLEAN_FRAME.income.sum()},{CLEAN_FRAME.temp.sum()},{CLEAN_FRAME.price.sum()}\n",
    "empty rows": f"{HEADER}\n\n  \n{BODY},,,,\n\n",
    "separator at the ends": CSV.replace("\n", ",\n"),
    "separator after the header": f"{HEADER},\n{BODY}",
    "row labels": CLEAN_FRAME.to_csv(),
    "spaces": CSV.replace(",", " , ").replace("New York", "New\xa0 York"),
    "quotes after spaces": re.sub(",(Oslo|city)", r', "\1"', CSV),
    "case in names": f"{HEADER.upper()}\n{BODY}",
    "case in categories": CSV.replace("Oslo", "OSLO", 2).replace("New York", "new york", 1),
    "decomposed accents": unicodedata.normalize("NFD", CSV),
    **{
        f"missing as {word}": CLEAN_FRAME.to_csv(index=False, na_rep=word)
        for word in ("N/A", "null", "None", "-", "?", " ", "#DIV/0!")
    },
    **{
        f"dates as {date_format}": CLEAN_FRAME.to_csv(index=False, date_format=date_format)
        for date_format in (
            "%d/%m/%Y",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%Y/%m/%d",
            "%d-%b-%y",
            "%B %d, %Y",
            "%m/%d/%Y %I:%M %p",
            "%Y-%m-%dT00:00",
        )
    },
}


@pytest.mark.parametrize("text", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_variant_gives_the_clean_table(read_training, text):
    assert_matches_clean_frame(read_training(text))


def test_other_formats_give_the_clean_table(read_training, tmp_path):
    compressed = gzip.compress(format_csv("\t").encode())
    assert_matches_clean_frame(read_training(compressed, name="t.TSV.GZ"))
    parquet = CLEAN_FRAME.astype({"city": "category"}).to_parquet()
    assert_matches_clean_frame(read_training(parquet, name="t.parquet"))
    for encoding in ("cp1252", "utf-16"):
        table = read_training(CSV.encode(encoding), options={"encoding": encoding})
        assert_matches_clean_frame(table)
    with pd.ExcelWriter(tmp_path / "book.xlsx") as workbook:
        pd.DataFrame({"Notes": ["price", "in euros"]}).to_excel(workbook, sheet_name="Notes")
        CLEAN_FRAME.to_excel(
            workbook, sheet_name="Data", index=False, startrow=2, startcol=1, na_rep="n/a"
        )
    table = read_training_file(tmp_path / "book.xlsx", ColumnRoles(["price"]))
    assert_matches_clean_frame(table)
    assert "'Data'" in " ".join(table.warnings)


def test_numbers_among_text_cells_of_a_sheet_keep_their_value(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["x", "z", "price"], [1.234, "1,5", 1], ["n/a", "2,5", 2], [2.345, "3,5", 4]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "t.xlsx")
    X = read_training_file(tmp_path / "t.xlsx", ColumnRoles(["price"])).X
    np.testing.assert_array_equal(X.T, [[1.234, np.nan, 2.345], [1.5, 2.5, 3.5]])


def test_merged_cell_fills_its_rows(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["site", "price"], ["north", 1], [None, 2], ["south", 4]]:
        workbook.active.append(row)
    workbook.active.merge_cells("A2:A3")
    workbook.save(tmp_path / "t.xlsx")
    X = read_training_file(tmp_path / "t.xlsx", ColumnRoles(["price"])).X
    assert X.site.tolist() == ["north", "north", "south"]


REJECTED_FILES = {
    "stray word": (
        format_csv(temp=lambda x: "broken" if x == CLEAN_FRAME.temp[2] else x),
        "'temp'.*row 4 has 'broken'",
    ),
    "stray word after blank lines": ("x,price\n1,1\n\n \n2,2\nten,3\n", "'x'.*row 6 has 'ten'"),
    "stray word among few targets": (
        "x,price\n" + "1,1\n2,2\n3,3\n" * 10 + "4,two\n",
        "'price' holds numbers, except for 'two'",
    ),
    "many values under a limit": (
        make_column_csv(*range(30), *["<5"] * 15),
        "'<5', the first of 15",
    ),
    "two currencies": (make_column_csv(*(f"${i}" for i in range(20)), "€3"), "'€3'"),
    "two decimal marks": (make_column_csv("1.5", "2.5", "3,5"), "'3,5'"),
    "superscript": (make_column_csv(1, 2, 3, "10²"), "'10²'"),
    "1,234": (make_column_csv("1,234", "5,678"), "'x', row 2.*'1,234'.*--decimal"),
    "1.234 among semicolons": (make_column_csv("12", "1.234", sep=";"), "row 3.*--decimal"),
    "01/02/2024": (make_column_csv("01/02/2024", "03/04/2024"), "'x'.*--day-first"),
    "both date orders": (make_column_csv("13/02/2024", "14/02/2024", "02/15/2024"), "'02/15/2024'"),
    "24-01-31": (make_column_csv("24-01-31", "24-02-15"), "'x'.*four-digit years"),
    "impossible date": (make_column_csv("2024-01-01", "2024-01-02", "2024-02-30"), "'2024-02-30'"),
    "infinity": (make_column_csv(1, "-inf"), "'x' .* finite numbers, but row 3.*--missing=-inf"),
    "missing target": ("x,price\n1,2\n2,\n", "'price' is missing in 1 row, first in row 3"),
    "one class": ("x,price\n1,low\n2,LOW\n", "'price' has one class"),
    "long row": (CSV + "a,b,c,d,e,f\n", f"Row {ROW_COUNT + 2} .* 6 cells"),
    "file cut short": (CSV + "2024-06-01,Os", f"Row {ROW_COUNT + 2} .* 2 cells"),
    "open quote": ('price,x\n1,a\n2,"b\n3,c\n4,d\n', "'x', row 3: a quote"),
    "open quote after paragraphs": ('price,x\n1,"a\nb"\n2,"b\n3,c\n', "Row 3 .*never closed"),
    "repeated name": ("x,x,price\n1,2,3\n4,5,6\n", "2 columns named 'x'"),
    "misspelled target": (
        CSV.replace("price", "prices"),
        "no column 'price'. Did you mean 'prices'",
    ),
    "no header": (BODY, "no column 'price'"),
    "no rows": (HEADER + "\n", "no rows"),
    "no rows or line end": (HEADER, "no rows"),
    "blank file": ("\n\n", "is empty"),
    "no inputs": ("price\n1\n2\n", "no column to predict from"),
    "another encoding": (CSV.encode("cp1252"), "--encoding"),
}


@pytest.mark.parametrize(("text", "message"), REJECTED_FILES.values(), ids=REJECTED_FILES)
def test_invalid_or_ambiguous_file_is_rejected_with_its_cause(read_training, text, message):
    with pytest.raises(ValueError, match=message):
        read_training(text)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz", "t.xls"])
def test_error_for_the_wrong_format_names_the_file(read_training, name):
    with pytest.raises(ValueError, match=name):
        read_training(CSV, name=name)


def test_options_resolve_ambiguous_cells(read_training):
    def read_cells(*cells, options=None, **roles):
        return read_training(make_column_csv(*cells), options=options, **roles).X.x.tolist()

    assert read_cells("1,234", "5", options={"decimal": "."}) == [1234, 5]
    assert read_cells("1,234", "5", options={"decimal": ","}) == [1.234, 5]
    assert read_cells("1.234", "5") == [1.234, 5]
    assert read_cells("01/02/2024", "", options={"date_order": "day"})[0] == datetime(2024, 2, 1)
    assert read_cells("01/02/2024", "", options={"date_order": "month"})[0] == datetime(2024, 1, 2)
    assert read_cells(20240131, 20240201, date=["x"])[0] == datetime(2024, 1, 31)
    assert read_cells(1, 2, "many", text=["X"]) == ["1", "2", "many"]
    assert read_cells("a", "A", match_case=True) == ["a", "A"]
    np.testing.assert_array_equal(read_cells(1, 2, "many", number=["x"]), [1, 2, np.nan])
    np.testing.assert_array_equal(
        read_cells(1, "-999.0", "gone", options={"missing": ["-999", "Gone"]}), [1, np.nan, np.nan]
    )
    table = read_training("x,price\n1,2\n2,\n3,4.5\n", options={"skip_missing_target": True})
    assert len(table.y) == 2


def test_another_column_decides_the_decimal_mark(read_training):
    assert read_training("x;price\n1.234;0,05\n2.345;2,5\n").X.x.tolist() == [1234, 2345]
    assert read_training("x;price\n1.234;0.05\n2.345;2.5\n").X.x.tolist() == [1.234, 2.345]


def test_answers_that_resemble_missing_values_stay_categories(read_training):
    answers = read_training(make_column_csv("none", "some", "NA"))
    assert answers.X.x.tolist() == ["none", "some", None]
    assert read_training(make_column_csv("+", "-")).X.x.tolist() == ["+", "-"]
    styles = read_training(make_column_csv(*["1Story"] * 20, "2Story", "Split"))
    assert styles.specs["x"].kind == "text"


def test_percentages_and_times_of_day_are_numbers(read_training):
    assert read_training(make_column_csv("45%", "5 %")).X.x.tolist() == [0.45, 0.05]
    times = read_training(make_column_csv("9:30", "12:15 AM", "1:45:00 pm"))
    assert times.X.x.tolist() == [9.5, 0.25, 13.75]


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["0", "1", "2", "3+"] * 9, "mixes numbers with text such as '3+'"),
        ([*[1, 2] * 20, "two"], "mixes numbers with text such as 'two'"),
        ([*(f"{i} kg" for i in range(20)), "300 g"], "in 'kg' with text such as '300 g'"),
        (["01234", "90210"], "leading zeros"),
        ([45294, 45299], "day numbers"),
        ([20240131, 20240201], "--date x"),
        (["yes", "yes", "Yes", "no", "No"], "such as 'Yes' and 'yes' are merged"),
    ],
)
def test_uncertain_inference_gives_a_warning(read_training, cells, warning):
    assert warning in " ".join(read_training(make_column_csv(*cells)).warnings)


@pytest.mark.parametrize(
    ("values", "stated_task", "task"),
    [
        ("0 1 1", None, "classification"),
        ("no yes no", None, "classification"),
        ("1 2 3", None, "regression"),
        ("1 2 3", "classification", "classification"),
        ("0 1 1", "regression", "regression"),
    ],
)
def test_task_is_inferred_from_the_target(read_training, values, stated_task, task):
    text = "x,price\n" + "".join(f"{i},{value}\n" for i, value in enumerate(values.split()))
    assert read_training(text, task=stated_task).task == task


def test_identifiers_are_excluded_and_leaky_columns_are_reported(read_training):
    rng = np.random.default_rng(1)
    n = 200
    price = rng.lognormal(size=n)
    frame = pd.DataFrame(
        {
            "PatientID": rng.integers(40, size=n),
            "email": [f"p{i}@example.org" for i in range(n)],
            "n": rng.permutation(n) + 1,
            "year": np.arange(n) + 1800,
            "pipe_id": rng.uniform(size=n).round(2),
            "valid": rng.integers(5, size=n),
            "strong": price * rng.lognormal(0, 0.3, n),
            "tax": (0.2 * price).round(3),
            "expensive": np.where(price > 1, "yes", "no"),
            "price": price,
        }
    )
    text = frame.to_csv(index=False)
    table = read_training(text)
    assert table.excluded_columns == dict.fromkeys(["PatientID", "email", "n"], "an identifier")
    assert "--group PatientID" in " ".join(table.warnings)
    assert table.leaky_columns == ["tax"]
    assert read_training(text, target="expensive").leaky_columns == ["tax", "price"]
    assert {"PatientID", "n"} < set(read_training(text, text=["patientid"], number=["n"]).X)


def test_identifier_and_single_invalid_cell_are_detected_in_a_long_table(read_training):
    body = "".join(f"r{i}x,{i % 50},{i % 7}\n" for i in range(60_000))
    assert read_training("ref,x,price\n" + body).excluded_columns == {"ref": "an identifier"}
    with pytest.raises(ValueError, match="row 60002 has 'oops'"):
        read_training(f"ref,x,price\n{body}last,oops,1\n")


@pytest.fixture
def read_new_rows(tmp_path):
    def read_text(text, spec, **reader_options):
        (tmp_path / "new.csv").write_text(text, encoding="utf-8")
        batches = ModelInputReader([spec], **reader_options).stream_batches(tmp_path / "new.csv")[1]
        return [value for batch in batches for value in batch.X[spec.name]]

    return read_text


def test_new_rows_are_read_as_the_training_rows_were(read_new_rows):
    cities = Column("City", "text", categories=["Oslo", "NA", "7"])
    actual = read_new_rows("city\n OSLO\nNA\nn/a\n7.0\nRome\n", cities)
    assert actual == ["Oslo", "NA", None, "7", "Rome"]
    assert read_new_rows("x\nTRUE\nfalse\n", Column("x", "number")) == [1, 0]
    day = Column("x", "date", cell_format=CellFormat(convention="day", time_zone=""))
    assert read_new_rows("x\n01/02/2024\n", day) == [datetime(2024, 2, 1)]
    number = Column("x", "number", cell_format=CellFormat(convention=","))
    assert read_new_rows("x;z\n1.234;a\n", number, separator=";") == [1234]


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        ("x\n45294\n", Column("x", "date"), "dates, but row 2 has '45294'"),
        (
            "x\n5 lb\n",
            Column("x", "number", cell_format=CellFormat(unit="kg")),
            "in 'kg', but row 2 has '5 lb'",
        ),
        ("x\n45%\n", Column("x", "number"), "without a unit"),
        ("x\n45\n", Column("x", "number", cell_format=CellFormat(unit="%")), "in '%'"),
        ("x;z\n1.234;a\n", Column("x", "number", (), CellFormat(convention=".")), "--decimal"),
    ],
)
def test_new_rows_in_another_format_are_rejected(read_new_rows, text, spec, message):
    with pytest.raises(ValueError, match=message):
        read_new_rows(text, spec)
