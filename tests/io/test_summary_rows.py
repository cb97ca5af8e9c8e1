"""Rows that are no data: subtotals, repeated headers, separators and sentinel values."""

from itertools import chain, pairwise

import numpy as np
import pandas as pd
import pytest

from vacua.io.model_inputs import ModelInputReader
from vacua.io.reading import ColumnRoles, FileOptions, read_training_file
from vacua.io.totals import find_unlabeled_totals

_rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "site": np.repeat(["north", "south", "west"], [5, 8, 7]),
        "crew": np.resize(["a", "b", "c", "d"], 20),
        "stops": _rng.integers(1, 30, 20),
        "y": _rng.uniform(10, 200, 20).round(1),
    }
)
HEADER, *ROWS = FRAME.to_csv(index=False, lineterminator="\n").splitlines()


@pytest.fixture
def read_lines(tmp_path):
    def read_training_lines(lines, options=None, **roles):
        (tmp_path / "t.csv").write_text("\n".join(lines), encoding="utf-8")
        file_options = FileOptions(**options or {})
        return read_training_file(tmp_path / "t.csv", ColumnRoles(["y"], **roles), file_options)

    return read_training_lines


def assert_equals_frame(table):
    assert table.X.join(table.y).values.tolist() == FRAME.values.tolist()
    assert not table.excluded_columns


@pytest.mark.parametrize("label", ["All", "", "Yhteensä"])
@pytest.mark.parametrize("position", ["below", "above", "below with a grand total"])
@pytest.mark.parametrize("sums_stops", [True, False])
def test_subtotals_that_add_up_are_removed(read_lines, tmp_path, label, position, sums_stops):
    def format_total(site, rows):
        return f"{site},{label},{rows.stops.sum() if sums_stops else ''},{rows.y.sum():.1f}"

    lines = [HEADER]
    for site, rows in FRAME.groupby("site"):
        section = [ROWS[i] for i in rows.index]
        section.insert(0 if position == "above" else len(section), format_total(site, rows))
        lines += section
    if "grand" in position:
        lines.append(format_total(label, FRAME))
    table = read_lines(lines)
    assert_equals_frame(table)
    assert "of totals" in " ".join(table.warnings)
    reader = ModelInputReader([table.specs["stops"]])
    assert reader.read_labeled_rows(tmp_path / "t.csv", [table.specs["y"]]).y.size == len(FRAME)


@pytest.mark.parametrize("label", ["Total", "All", ""])
@pytest.mark.parametrize("step", [1, -1], ids=["below", "above"])
@pytest.mark.parametrize("has_grand_total", [True, False])
def test_nested_subtotals_are_removed(read_lines, label, step, has_grand_total):
    def format_section(lines, start, stop):
        rows = FRAME[start:stop]
        total = f"{rows.site[start]},{label},{rows.stops.sum()},{rows.y.sum():.1f}"
        return [*lines, total] if step == 1 else [total, *lines]

    lines = []
    for boundaries in ([0, 2, 5], [5, 13], [13, 15, 17, 20]):
        sections = [format_section(ROWS[i:j], i, j) for i, j in pairwise(boundaries)]
        lines += format_section(chain(*sections), boundaries[0], boundaries[-1])
    lines = format_section(lines, 0, 20) if has_grand_total else lines
    assert_equals_frame(read_lines([HEADER, *lines]))


@pytest.mark.parametrize("label", ["All", "Total"])
def test_labeled_totals_of_groups_are_removed_in_any_order(read_lines, label):
    sums = [FRAME.groupby(key, as_index=False)[["stops", "y"]].sum() for key in ("site", "crew")]
    cube = pd.concat([FRAME, *sums]).fillna(label)
    assert_equals_frame(read_lines(cube.to_csv(index=False).splitlines()))


def test_last_row_of_means_named_all_is_removed(read_lines):
    means = f"All,,{FRAME.stops.mean()},{FRAME.y.mean()}"
    assert_equals_frame(read_lines([HEADER, *ROWS, means]))


def test_category_named_all_is_kept(read_lines):
    assert len(read_lines([HEADER, *(row.replace(",d,", ",All,") for row in ROWS)]).X) == len(FRAME)


@pytest.mark.parametrize("levels", [["Some", "All"], ["Poor", "Average", "Good"]])
def test_level_of_a_factorial_design_is_kept(read_lines, levels):
    design = pd.MultiIndex.from_product([levels, [4, 8, 16, 32, 64]], names=["level", "dose"])
    frame = pd.DataFrame({"y": FRAME.y[: len(design)].to_numpy()}, design)
    assert len(read_lines(frame.to_csv().splitlines()).X) == len(frame)


def test_ordinary_numbers_are_not_taken_for_subtotals():
    rng = np.random.default_rng(0)
    for row_count in rng.integers(5, 60, 300):
        columns = {
            "count": rng.poisson(rng.lognormal(0, 1.5, row_count)).astype(float),
            "rating": rng.integers(10, size=row_count).astype(float),
            "power": 2.0 ** np.arange(row_count),
        }
        assert not find_unlabeled_totals(columns, np.arange(row_count), []).any()


@pytest.mark.parametrize("repetition", [HEADER, "\ufeff" + HEADER, HEADER.upper()])
def test_repeated_header_is_removed(read_lines, repetition):
    table = read_lines([HEADER, *ROWS[:9], repetition, *ROWS[9:], repetition])
    assert_equals_frame(table)
    assert "2 rows with a repeated header, first in row 11" in " ".join(table.warnings)


def test_repeated_units_are_removed(read_lines):
    head = [HEADER, ",,(count),km"]
    assert_equals_frame(read_lines([*head, *ROWS[:9], *head, *ROWS[9:]]))


def test_header_in_another_order_is_refused(read_lines):
    with pytest.raises(ValueError, match=r"Row 11 .* repeats the header .* another order"):
        read_lines([HEADER, *ROWS[:9], "site,crew,y,stops", *ROWS[9:]])


@pytest.mark.parametrize("ending", [";", ";;", ",,,", ";;,,,"])
def test_trailing_separators_are_ignored(read_lines, ending):
    lines = [line.replace(",", ";") + ending for line in [HEADER, *ROWS, ",,,", ",,,"]]
    assert_equals_frame(read_lines(lines))


def insert_sentinel(value, *names):
    frame = FRAME.copy()
    frame.loc[[2, 7, 11], list(names)] = value
    return frame.to_csv(index=False).splitlines()


@pytest.mark.parametrize("value", [-200, -999, 9999])
def test_sentinel_in_the_target_and_an_input_is_refused(read_lines, value):
    lines = insert_sentinel(value, "stops", "y")
    with pytest.raises(ValueError, match=rf"{value} recurs in 'y', 'stops'.*--missing.{value}"):
        read_lines(lines)
    options = {"missing": [str(value)], "skip_missing_target": True}
    assert len(read_lines(lines, options).X) == len(FRAME) - 3
    assert len(read_lines(lines, number=["y"]).X) == len(FRAME)


@pytest.mark.parametrize("name", ["stops", "y"])
def test_sentinel_in_one_column_gives_a_warning(read_lines, name):
    assert "--missing=-99" in " ".join(read_lines(insert_sentinel(-99, name)).warnings)


@pytest.mark.parametrize("value", [0, 1000])
def test_other_recurring_extremes_are_data(read_lines, value):
    assert "--missing" not in " ".join(read_lines(insert_sentinel(value, "stops", "y")).warnings)
