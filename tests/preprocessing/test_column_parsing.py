"""Numbers, times and dates in a frame: the right value, or an error that names the column."""

from datetime import date, time
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from vacua.preprocessing.columns import MISSING_CODE, UNSEEN_CODE, Column
from vacua.preprocessing.schema import Schema, convert_to_table

pytestmark = pytest.mark.filterwarnings("error")


def parse_column(training_values, new_values=None):
    """Return the floats of `new_values`, which must be equal alone and in a long table."""
    schema = Schema.from_table(pd.DataFrame({"x": training_values}))
    frame = pd.DataFrame({"x": training_values if new_values is None else new_values})
    actual = schema.parse_table(frame)[:, 0]
    single_values = [schema.parse_table(frame[i : i + 1])[0, 0] for i in range(len(frame))]
    np.testing.assert_array_equal(single_values, actual)
    np.testing.assert_array_equal(
        schema.parse_table(pd.concat([frame] * 130))[:, 0], [*actual] * 130
    )
    return actual


def count_days(*texts):
    return (np.array(texts, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["-$300", "($300)", "$-5", "$1,200", "7"], [-300, -300, -5, 1200, 7]),
        (["$ (1,200.50)", "$(3)", "$ 4 "], [-1200.5, -3, 4]),
        (["1,20 kg", "1,234 kg", "n/a"], [1.2, 1.234, np.nan]),
        (["1.234,5", "1.000", "−2"], [1234.5, 1000, -2]),
        (["1,234.5", "12,34,567", "1'000", "1e3", ".5", "5."], [1234.5, 1234567, 1e3, 1e3, 0.5, 5]),
        (["45%", "-5 %"], [0.45, -0.05]),
        (["1", "?", "3"], [1, np.nan, 3]),
        ([1.234, "2.5", "unknown", Decimal("3.5")], [1.234, 2.5, np.nan, 3.5]),
        (["TRUE", "false", "?"], [1, 0, np.nan]),
        (["9:30", "1:45 PM"], [9.5, 13.75]),
        (["09:30:00+02:00", "13:45:00Z"], [9.5, 13.75]),
        ([time(9, 30), None, time(0, 0, 4, 500_000)], [9.5, np.nan, 0.00125]),
        (pd.array([time(9, 30)], pd.ArrowDtype(pa.time64("ns"))), [9.5]),
        (convert_to_table(pl.DataFrame({"x": [time(9, 30)]})).x, [9.5]),
        (pd.to_timedelta(["1h", None]), [3600, np.nan]),
    ],
)
def test_numbers_and_times_get_their_values(values, expected):
    np.testing.assert_array_equal(parse_column(values), expected)


@pytest.mark.parametrize(
    "values",
    [
        ["01/31/2022", "02/01/2022", "unknown"],
        ["31/01/22", "1/2/22", None],
        ["31.01.2022", "01.02.2022", ""],
        ["31 Jan 2022", "February 1, 2022", "-"],
        ["2022/01/31", "2022-02", "N/A"],
        ["2022年1月31日", "2022/02", None],
        ["2022-Jan-31", "2022M02", None],
        ["2022.1.31", "Feb/2022", None],
        ["2022-1-31", "2022 Feb", None],
        ["31JAN2022", "02/2022", None],
        ["Monday, January 31st, 2022", "Tue, 01 Feb 2022 00:00:00 GMT", None],
        [date(2022, 1, 31), pd.Timestamp("2022-02-01"), "unknown"],
    ],
)
def test_dates_get_their_values(values):
    np.testing.assert_array_equal(parse_column(values), count_days("2022-01-31", "2022-02", "NaT"))


def test_quarter_is_its_first_day():
    quarters = pd.period_range("2022Q3", periods=3, freq="Q")
    np.testing.assert_array_equal(parse_column(quarters.astype(str)), parse_column(quarters))
    np.testing.assert_array_equal(parse_column(quarters.strftime("Q%q %Y")), parse_column(quarters))


@pytest.mark.parametrize(
    "text",
    ["Jan-22", "2024-W05", "1. März 2024", "Mon Jan 31 10:00:00 2022", "2022-01-31 10:00 EST"],
)
def test_dates_in_an_unknown_format_are_text_with_a_warning(text):
    with pytest.warns(UserWarning, match="'x' looks like dates .*to_datetime"):
        assert Column.from_values("x", pd.Series([text, None])).categories == (text,)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024", "03/04/2024"], "row 0: .*the day or the month.*to_datetime"),
        (["5", "1,234"], "row 1: .*thousands mark.*read_csv"),
        (["4/24/50", "4/24/80"], "row 0: .*century"),
        (["58:30", "1:02:10"], "row 0: .*h:mm"),
        (["24-01-31", "24-02-15"], "row 0: .*its year"),
        (["2024-01-31 09:00+01:00", "2024-01-31 09:00"], "row 1: .*tz_localize"),
        ([*map(str, range(60)), "oops"], "row 60 has 'oops'.*category dtype"),
        (["2024-02-28", "2024-02-29", "2024-02-30"], "row 2 has '2024-02-30'"),
    ],
)
def test_ambiguous_column_is_refused_unless_it_is_categorical(values, message):
    with pytest.raises(ValueError, match=f"Column 'x'.* {message}"):
        parse_column(values)
    assert sorted(parse_column(pd.Categorical(values))) == list(range(len(values)))


def test_other_columns_decide_a_convention():
    frame = pd.DataFrame({"a": ["01/02/2024"], "b": ["13/02/2024"], "c": ["1,234"], "d": [2.5]})
    actual = Schema.from_table(frame).parse_table(frame)[0]
    assert actual.tolist() == [*count_days("2024-02-01", "2024-02-13"), 1234, 2.5]
    assert Schema.from_table(frame[["c"]], targets=np.array([2.5])).parse_table(frame) == [1234]


@pytest.mark.parametrize(
    ("training_values", "new_value"),
    [(["500 g", "20 g"], "2.5 kg"), ([1.0, 2.0], "2.5 kg"), (["$5", "$6"], "€5"), (["5%"], "45")],
)
def test_another_unit_is_refused(training_values, new_value):
    with pytest.raises(ValueError, match=f"'x' must hold numbers .* has '{new_value}'"):
        parse_column(training_values, [new_value])


def test_cell_without_an_inconvertible_unit_is_missing_with_a_warning():
    with pytest.warns(UserWarning, match="'x', cells that are not numbers in 'kmpl' are missing"):
        actual = parse_column(["18.5 kmpl", "21 kmpl"], ["13.2 km/kg", "20 kmpl"])
    np.testing.assert_array_equal(actual, [np.nan, 20])


@pytest.mark.parametrize("training_values", [["EUR 5"], ["true"], pd.to_timedelta(["1h"])])
def test_stray_word_in_new_rows_is_refused(training_values):
    with pytest.raises(ValueError, match="row 0 has 'oops'"):
        parse_column(training_values, ["oops"])


@pytest.mark.parametrize(
    "values",
    [
        [*map(str, range(17590, 17610)), "PC 17599"],
        ["85120", "22423", "85123A"],
        ["3", "3", "2", "3", "5", "3", "U"],
    ],
)
def test_codes_and_recurring_grades_are_text_with_a_warning(values):
    with pytest.warns(UserWarning, match=f"mixes numbers with text such as '{values[-1]}'"):
        assert set(Column.from_values("x", pd.Series(values)).categories) == set(values)


def test_two_digit_year_takes_the_century_of_training():
    dates = pd.to_datetime(["1925-01-01", "1997-01-01"])
    expected = count_days("1935-03-14", "1999-03-14", "2001-03-14")
    np.testing.assert_array_equal(parse_column(dates, ["3/14/35", "3/14/99", "3/14/01"]), expected)
    assert parse_column(["3/14/1925", "3/14/35", "3/14/1997"])[1] == expected[0]
    with pytest.raises(ValueError, match="century"):
        parse_column(dates, ["3/14/11"])
    with pytest.raises(ValueError, match="century"):
        parse_column(pd.to_datetime(["1910-01-01", "2024-01-01"]), ["3/14/15"])


WINTER = pd.DatetimeIndex(["2023-03-10 09:00"], tz="America/New_York")
SUMMER = pd.DatetimeIndex(["2023-03-14 09:00"], tz="America/New_York")


@pytest.mark.parametrize("training_values", [WINTER, WINTER.astype(str)])
@pytest.mark.parametrize("new_values", [SUMMER, SUMMER.astype(str), SUMMER.to_pydatetime()])
def test_dates_with_a_zone_are_in_local_time(training_values, new_values):
    assert parse_column(training_values, new_values) == count_days("2023-03-14T09:00")


@pytest.mark.parametrize("new_values", [SUMMER.tz_convert("Asia/Tokyo"), ["2023-03-14T13:00Z"]])
def test_another_zone_is_converted(new_values):
    assert parse_column(WINTER, new_values) == count_days("2023-03-14T09:00")
    assert parse_column(WINTER.tz_convert("UTC"), new_values) == count_days("2023-03-14T13:00")


def test_dates_with_and_without_a_zone_are_not_compared():
    with pytest.raises(ValueError, match=r"'x', row 0: .*local time or UTC"):
        parse_column(WINTER, SUMMER.tz_localize(None))
    with pytest.raises(ValueError, match=r"'x', row 0: .*tz_localize\(None\)"):
        parse_column(WINTER.tz_localize(None), SUMMER)


def test_column_of_an_older_model_file_stays_in_utc():
    for values in (SUMMER, SUMMER.tz_convert(None)):
        assert Column("x", "date").parse_values(pd.Series(values)) == count_days("2023-03-14T13:00")


@pytest.mark.parametrize(
    "values",
    [
        ["01", "02", "10"],
        ["2WD", "4WD"],
        ["NA", "EU"],
        ["a", "none"],
        ["Heat (1995)", "Mars 2"],
        ["BMW 2002", "2012 GTI"],
    ],
)
def test_labels_stay_categories(values):
    assert set(Column.from_values("x", pd.Series(values)).categories) == set(values)


def test_spellings_of_a_category_are_merged_unless_it_is_categorical():
    values = ["Oslo", " Oslo", "OSLO", "?", "Lima"]
    with pytest.warns(UserWarning, match="'OSLO' and 'Oslo' are merged"):
        actual = parse_column(values, [*values, "lima ", "Rome"])
    assert actual.tolist() == [1, 1, 1, MISSING_CODE, 0, 0, UNSEEN_CODE]
    assert len(set(parse_column(pd.Categorical(values)))) == 5
