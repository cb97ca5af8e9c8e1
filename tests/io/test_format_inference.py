"""A format is inferred from a column's cells or from proof in others, or else is an error."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest

from vacua.io.model_inputs import ModelInputReader
from vacua.io.reading import ColumnRoles, FileOptions, read_training_file
from vacua.io.screening import is_identifier
from vacua.preprocessing.columns import Column


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.csv"


@pytest.fixture
def read_training(path):
    """A function that reads a file's text, or columns of cells with an added target y."""

    def read_content(content, separator=",", options=None, **roles):
        if not isinstance(content, str):
            frame = pd.DataFrame(content if isinstance(content, dict) else {"x": content})
            content = frame.assign(y=frame.index * 37 % 11 + 1).to_csv(index=False, sep=separator)
        path.write_bytes(content.encode())
        return read_training_file(path, ColumnRoles(["y"], **roles), FileOptions(**options or {}))

    return read_content


@pytest.fixture
def read_new_cells(path):
    """A function that parses cells for a model whose column x has the given spec."""

    def read_cells(cells, spec, **options):
        pd.DataFrame({"x": cells}).to_csv(path, index=False)
        _, batches = ModelInputReader([spec], FileOptions(**options)).stream_batches(path)
        return [value for batch in batches for value in batch.X.x]

    return read_cells


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("row_template", ["{item},{i},{i}", "{i},{item},{i}", "{i},{i},{item}"])
@pytest.mark.parametrize("quoted_items", [('"big', '"big'), ('"', '"'), ('"big', '12"')])
def test_stray_quotes_do_not_merge_rows(read_training, quoted_items, row_template, line_end):
    items = ["small", quoted_items[0], "small", "small", quoted_items[1], "small"]
    header = row_template.format(item="item", i="{}").format("x", "y")
    rows = [row_template.format(item=item, i=i) for i, item in enumerate(items)]
    text = line_end.join([header, *rows, ""])
    with pytest.raises(ValueError, match=r"'item', row 3: .*--quotes literal"):
        read_training(text)
    assert read_training(text, options={"quotes": "literal"}).X.item.tolist() == items


def test_cells_may_span_lines(read_training):
    assert len(read_training({"n": [1, 2, 3], "x": ["a\nb", "c\n\nd", "e\nf, g, h"]}).X) == 3
    addresses = 'y,x\n1,"1 High St\nOslo, NO"\n2,home\n'
    with pytest.raises(ValueError, match="--quotes paired"):
        read_training(addresses)
    assert read_training(addresses, options={"quotes": "paired"}).X.x[0] == "1 High St Oslo, NO"


@pytest.mark.parametrize(
    ("cells", "clock", "values"),
    [
        (["58:30", "1:02:15"], "m:ss", [58.5, 62.25]),
        (["58:30", "1:02:15"], "h:mm", [58.5, 1.0375]),
        (["58:30", "45:00"], None, [58.5, 45]),
        (["58:30.0", "1:02:15", "0:30"], None, [58.5, 62.25, 0.5]),
        (["9:30", "1:45:00\u202fPM"], "m:ss", [9.5, 13.75]),
        (["-0:30:00", "124:15:00", "0:00:04.5"], None, [-0.5, 124.25, 0.00125]),
        (["0 days 01:30:00", "1 day, 2:00:00", "-1 days +23:00:00"], None, [1.5, 26, -1]),
    ],
)
def test_times_have_the_same_unit_in_training_and_prediction(
    read_training, read_new_cells, cells, clock, values
):
    table = read_training(cells, options={"clock": clock})
    assert table.X.x.tolist() == values
    assert [read_new_cells([cell], table.specs["x"])[0] for cell in cells] == values


@pytest.mark.parametrize(
    ("training_cells", "cell", "value"),
    [(["58:30", "45:00"], "1:02:15", 62.25), (["1:02:15", "2:00:00"], "45:00", 0.75)],
)
def test_mixed_time_formats_require_the_clock_option(
    read_training, read_new_cells, training_cells, cell, value
):
    with pytest.raises(ValueError, match=r"'x', row .*--clock m:ss"):
        read_training([*training_cells, cell])
    spec = read_training(training_cells).specs["x"]
    with pytest.raises(ValueError, match=f"'{cell}'.*--clock"):
        read_new_cells([cell], spec)
    assert read_new_cells([cell], spec, clock="m:ss") == [value]


@pytest.mark.parametrize("separator", [",", ";"])
@pytest.mark.parametrize("answers", ["1 2,3 2 1,2 3 1", "1,2 1,3 2,3 3,4 2,4 1,4", "3,1 1 2 3 1 2"])
def test_lists_of_answers_are_not_decimals(read_training, answers, separator):
    columns = {"x": answers.split(), "ph": ["7.711", "6.475"] * 3}
    with pytest.raises(ValueError, match=r"'x', row .*a list of answers.*--text x or --number x"):
        read_training(columns, separator)
    options = {"decimal": "."} if separator == ";" else {}
    X = read_training(columns, separator, text=["x"], options=options).X
    assert X.x.tolist() == answers.split()
    assert X.ph[0] == 7.711


@pytest.mark.parametrize("cells", ["1,5 2 2,5 5 4,5", "1,6 1,7 1,8 2", "1,3 2 3,3 3", "2,3 3,05 3"])
def test_decimal_commas_that_cannot_be_lists_are_numbers(read_training, cells):
    expected = [float(cell.replace(",", ".")) for cell in cells.split()]
    assert read_training(cells.split(), ";").X.x.tolist() == expected


def test_possible_codes_decide_no_convention_for_other_columns(read_training):
    with pytest.raises(ValueError, match=r"'ph'.*--decimal"):
        read_training({"x": ["2,3", "3"], "ph": ["7.711", "6.475"]}, number=["x"])
    with pytest.raises(ValueError, match=r"'mass'.*--decimal"):
        read_training({"section": ["1.2", "1.12"], "mass": ["1,234", "2,345"]}, ";")
    with pytest.raises(ValueError, match=r"'sent'.*--day-first"):
        read_training({"made": ["01.02.2024", "13.02.2024"], "sent": ["01/02/2024", "03/04/2024"]})


def test_sodium_and_names_are_not_missing(read_training, read_new_cells):
    table = read_training(["K", "Na", "Nat", "NA", "NaN", "nan", "Null"])
    assert table.X.x.tolist() == ["K", "Na", "Nat", None, None, None, None]
    assert "'NA' is missing and 'Na' is not" in " ".join(table.warnings)
    spec = Column("x", "text", categories=["K", "Na"])
    assert read_new_cells(["Na", "NA", "k"], spec) == ["Na", None, "K"]
    table = read_training(["K", "Na", "Ca"], options={"missing": ["Na"]})
    assert table.X.x.tolist() == ["K", None, "Ca"]
    np.testing.assert_array_equal(read_training(["1", "Na", "2"]).X.x, [1, np.nan, 2])


@pytest.mark.parametrize("cells", ["AA Aa aa", "mM MM nM", "AaBbCc aabbcc x", "AAA Aaa B", "m M f"])
def test_codes_that_differ_in_case_are_kept_apart_with_a_warning(read_training, cells):
    columns = {"x": cells.split() * 2, "z": range(6)}
    table = read_training(columns)
    assert table.X.x.tolist() == columns["x"]
    assert "are kept apart. --ignore-case merges them" in " ".join(table.warnings)
    assert read_training(columns, match_case=True).X.x.tolist() == columns["x"]
    assert "merged" in " ".join(read_training(columns, match_case=False).warnings)


def test_no_case_option_is_required_for_identifiers_or_known_categories(
    read_training, read_new_cells
):
    assert "id" in read_training({"id": ["aB", "Ab", "ab"], "x": [1, 2, 4]}).excluded_columns
    spec = Column("x", "text", categories=["AA", "Aa"])
    assert read_new_cells(["aa", "Aa"], spec) == ["aa", "Aa"]


@pytest.mark.parametrize("date_format", ["%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%d %B %y 00:00"])
def test_two_digit_years_follow_the_first_year_option(read_training, date_format):
    days = [datetime(year, 4, 24) for year in (1999, 1969, 2039, 2005, 1950)]
    cells = [day.strftime(date_format) for day in days]
    assert read_training(cells[:4]).X.x.tolist() == days[:4]
    with pytest.raises(ValueError, match=r"'x', row 6.*--first-year"):
        read_training(cells)
    assert read_training(cells, options={"first_year": 1950}).X.x.tolist() == days
    assert read_training(cells, options={"first_year": 2000}).X.x.dt.year.min() == 2005


CSV_TEMPLATE = "g,a,y\n{}A,1,10\nA,2,30\n{}B,4,20\nB,8,70\nB,3,5\n{}"


@pytest.mark.parametrize(
    "extra_rows",
    [
        ("", "Subtotal,3,40\n", "Subtotal,15,95\nTotal,18,135\n"),
        ("", "A Total,3,40\n", "B Total,15,95\nGrand Total,18,135\n"),
        ("Total A,3,40\n", "Total B,15,95\n", ""),
        ("TOTAL:,18,135\n", "", ""),
        ("", "Mean,1.5,20\n", "Mean,5,31.7\n"),
        ("", "", "Total,,135\nAverage,3.6,27\n"),
    ],
)
def test_consistent_totals_are_removed_at_any_position(read_training, path, extra_rows):
    table = read_training(CSV_TEMPLATE.format(*extra_rows))
    assert table.y.y.tolist() == [10, 30, 20, 70, 5]
    assert "of totals" in " ".join(table.warnings)
    y = ModelInputReader([table.specs["a"]]).read_labeled_rows(path, [table.specs["y"]]).y
    assert y.equals(table.y)


@pytest.mark.parametrize("extra_rows", [("", "Subtotal,9,9\n", ""), ("", "", "Average,9,9\n")])
def test_inconsistent_totals_require_the_text_option(read_training, path, extra_rows):
    with pytest.raises(ValueError, match=r"'g', row .*does not add up.*--text g"):
        read_training(CSV_TEMPLATE.format(*extra_rows))
    table = read_training(CSV_TEMPLATE.format(*extra_rows), text=["g"])
    inputs = [Column("g", "text", categories=sorted(set(table.X.g)))]
    assert (
        len(table.X)
        == len(ModelInputReader(inputs).read_labeled_rows(path, [table.specs["y"]])[0])
        == 6
    )


@pytest.mark.parametrize("label", ["Average", "Total", "Total Recall"])
def test_category_may_be_spelled_like_a_total(read_training, label):
    extra_rows = [f"{label},7,1\n", f"{label},6,2\n", f"{label},9,3\n"]
    assert len(read_training(CSV_TEMPLATE.format(*extra_rows)).X) == 8


def test_grade_named_average_is_kept_beside_a_real_total(read_training):
    text = CSV_TEMPLATE.format("Average,7,1\n", "Average,6,2\n", "Total,31,138\n")
    assert len(read_training(text).X) == 7


@pytest.mark.parametrize(
    ("first_row", "is_units_row"),
    [(",kg,1/s", True), ("(name),kg,cm", True), ("Bob,absent,absent", False), (",<5,<2", False)],
)
def test_only_a_row_without_data_is_skipped_as_units(path, first_row, is_units_row):
    path.write_text(f"name,a,b\n{first_row}\nAl,1,2\nCy,3,4\nDi,5,6\n")
    ((batch, _, _),) = ModelInputReader([Column("name", "text")]).stream_batches(path)[1]
    assert len(batch.row_numbers) == (3 if is_units_row else 4)


def test_numeric_first_row_is_not_used_as_the_header(path):
    reader = ModelInputReader(
        [Column("x0", "number"), Column("x1", "number")], has_column_names=False
    )
    path.write_text("0,1\n3,4\n")
    assert next(reader.stream_batches(path)[1])[1].values.tolist() == [[3, 4]]
    path.write_text("1.5,2\n3,4\n")
    with pytest.raises(ValueError, match="Add a row of column names"):
        reader.stream_batches(path)


def test_suggested_option_keeps_an_identifier(read_training, monkeypatch):
    columns = {"mail": [f"p{i}@example.org" for i in range(20)], "n": range(20), "x": [1, 2] * 10}
    warnings = " ".join(read_training(columns).warnings)
    assert "--text mail keeps it" in warnings
    assert "--number n keeps it" in warnings
    assert list(read_training(columns, text=["mail"], number=["n"]).X) == list(columns)
    monkeypatch.setattr("vacua.io.limits.MAX_CATEGORIES", 100)
    high_cardinality_columns = {"mail": [f"p{i}" for i in range(102)], "x": [1, 2] * 51}
    assert "keeps it" not in " ".join(read_training(high_cardinality_columns).warnings)


def test_names_are_identifiers_but_free_text_is_not():
    rng = np.random.default_rng(0)
    words = [f"w{letter}" for letter in "abcdefghijklmnopqrst"]
    notes = [" ".join(rng.choice(words, 6)) for _ in range(60)]
    names = [" ".join(rng.choice(words, 2)) for _ in range(60)]
    assert not is_identifier("note", np.array(notes, object))
    assert is_identifier("customer", np.array(names, object))
