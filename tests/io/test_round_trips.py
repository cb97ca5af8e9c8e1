"""A random table in any file format is read back equal, or an error names the option it needs."""

import csv
import gzip
import io
import re
import shlex
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vacua.cli import inputs
from vacua.cli.arguments import build_parser
from vacua.io.model_inputs import ModelInputReader

VOCABULARIES = [
    ["Oslo", "São Paulo", "東京", "New York"],
    ["K", "Na", "Ca", "Nat"],
    ["AA", "Aa", "aa"],
    ["Good", "Average", "Total", "Poor"],
    ['5" nail', "a, b; c|d", "it's", '"so" said'],
    ["none", "unknown", "some"],
]
DATE_FORMATS = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y", "%B %d, %Y"]
TITLE_ROWS = [["Results"], []]


def generate_numbers(rng, n):
    values = rng.uniform(rng.choice([-1, 0, 0.2]), 1, n) * 10.0 ** rng.integers(8)
    return values.round(rng.integers(4)).tolist()


def generate_dates(rng, n):
    first_date = datetime(int(rng.integers(1940, 2010)), 1, 1)
    offsets = rng.integers(rng.choice([9, 7000]), size=n)
    return [first_date + timedelta(days=int(offset)) for offset in offsets]


def generate_durations(rng, n):
    seconds = rng.integers(rng.choice([7000, 200_000]), size=n)
    return [timedelta(seconds=int(value)) for value in [*seconds[1:], 3600]]


def generate_categories(rng, n):
    return rng.choice(VOCABULARIES[rng.integers(len(VOCABULARIES))], n).tolist()


COLUMN_GENERATORS = [
    generate_numbers,
    generate_numbers,
    generate_dates,
    generate_durations,
    generate_categories,
]


def generate_table(rng):
    """Return columns by name, as lists of floats, dates, durations, text and None."""
    n = int(rng.integers(3, 25))
    table = {}
    for j, generate_column in enumerate(rng.choice(COLUMN_GENERATORS, rng.integers(1, 5))):
        cells = generate_column(rng, n)
        for i in range(1, n - 1):
            if rng.random() < 0.1:
                cells[i] = None
        table[f"c{j}"] = cells
    table["y"] = (rng.permutation(n) * 7.0 + 0.25).tolist()
    return table


@dataclass
class Locale:
    decimal_mark: str
    thousands_mark: str
    date_format: str
    omit_zero_hours: bool
    missing_text: str

    def format_value(self, value):
        if isinstance(value, float):
            marks = {ord("."): self.decimal_mark, ord(","): self.thousands_mark}
            return f"{value:,}".removesuffix(".0").translate(marks)
        if isinstance(value, datetime):
            return value.strftime(self.date_format)
        if isinstance(value, timedelta):
            minutes, seconds = divmod(int(value.total_seconds()), 60)
            text = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
            return text.removeprefix("0:") if self.omit_zero_hours else text
        return self.missing_text if value is None else value


# Each save function returns the file's path and the command-line options that describe it.


def save_as_text(table, rng, directory):
    marks = rng.choice([".", ".,", ". ", ".'", ",", ",.", ", "])
    locale = Locale(
        decimal_mark=marks[0],
        thousands_mark=marks[1:],
        date_format=rng.choice(DATE_FORMATS),
        omit_zero_hours=rng.random() < 0.5,
        missing_text=rng.choice(["", "NA", "n/a", "NULL", "#N/A"]),
    )
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=rng.choice(list(",;\t|")),
        quoting=[csv.QUOTE_MINIMAL, csv.QUOTE_ALL][rng.integers(2)],
        lineterminator=rng.choice(["\n", "\r\n"]),
    )
    if rng.integers(2):
        writer.writerows(TITLE_ROWS)
    writer.writerow(table)
    for row in zip(*table.values(), strict=True):
        writer.writerow(map(locale.format_value, row))
    data = text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"]))
    path = directory / rng.choice(["t.csv", "t.csv.gz"])
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path, [
        f"--decimal {'point' if locale.decimal_mark == '.' else 'comma'}",
        "--day-first" if locale.date_format.startswith("%d") else "--month-first",
        "--clock m:ss",
    ]


def save_as_parquet(table, rng, directory):
    columns = {name: pa.array(cells) for name, cells in table.items()}
    for name, column in columns.items():
        if column.type == pa.string():
            encodings = [column, column.cast(pa.large_string()), column.dictionary_encode()]
            columns[name] = encodings[rng.integers(3)]
    path = directory / "t.parquet"
    use_int96 = bool(rng.integers(2))
    pq.write_table(
        pa.table(columns), path, row_group_size=4, use_deprecated_int96_timestamps=use_int96
    )
    return path, []


def save_as_workbook(table, rng, directory):
    workbook = openpyxl.Workbook()
    title_rows = TITLE_ROWS if rng.integers(2) else []
    for row in [*title_rows, list(table), *zip(*table.values(), strict=True)]:
        workbook.active.append(row)
    path = directory / "t.xlsx"
    workbook.save(path)
    return path, []


def read_with_retries(path, valid_options):
    """Read `path` as a user would: after each error, add the valid option that it names."""
    arguments = ["fit", str(path), "--target", "y"]
    while True:
        options = build_parser().parse_args(arguments)
        try:
            return inputs.read_training_table(options), options
        except ValueError as error:
            suggested_options = [
                option for option in valid_options if re.sub(r" \d{4}$", "", option) in str(error)
            ]
            if not suggested_options or not str(error).startswith("Column '"):
                raise
            valid_options.remove(suggested_options[0])
            arguments += shlex.split(suggested_options[0])


@pytest.mark.parametrize(
    ("save_table", "seed_count"),
    [(save_as_text, 60), (save_as_parquet, 10), (save_as_workbook, 10)],
)
def test_saved_table_is_read_back_equal(save_table, seed_count, tmp_path):
    for seed in range(seed_count):
        rng = np.random.default_rng(seed)
        columns = generate_table(rng)
        path, valid_options = save_table(columns, rng, tmp_path)
        valid_options += ["--match-case", "--first-year 1940"]
        for name, cells in columns.items():
            valid_options.append(f"--{'text' if isinstance(cells[0], str) else 'number'} {name}")
        varying_columns = {name: cells for name, cells in columns.items() if len(set(cells)) > 1}
        if len(varying_columns) == 1:
            continue
        table, options = read_with_retries(path, valid_options)
        frame = table.X.join(table.y)
        assert list(frame) == list(varying_columns), seed
        for name, cells in varying_columns.items():
            expected = cells
            if isinstance(cells[0], timedelta):
                unit_seconds = {"h": 3600, "m": 60, "s": 1}[table.specs[name].cell_format.unit[:1]]
                expected = [
                    None if cell is None else cell.total_seconds() / unit_seconds for cell in cells
                ]
            actual = [None if pd.isna(value) else value for value in frame[name]]
            assert actual == expected, (seed, name)

        reader = ModelInputReader(
            specs=[table.specs[name] for name in frame],
            options=inputs.build_file_options(options),
            separator=table.separator,
        )
        _, batches = reader.stream_batches(path)
        streamed = pd.concat(batch.X for batch in batches).reset_index(drop=True)
        pd.testing.assert_frame_equal(streamed.astype(frame.dtypes), frame, obj=f"seed {seed}")
