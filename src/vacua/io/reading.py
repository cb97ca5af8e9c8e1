"""Reading of a training file into frames, with the kind of each column inferred."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from vacua.io import column_selection, screening, totals
from vacua.io.column_parsing import describe_file_remedy, parse_file_columns
from vacua.io.delimited import DelimitedSource
from vacua.io.row_factors import EXPOSURE, WEIGHT, RowFactors, find_counted_rows
from vacua.io.sentinels import check_sentinels
from vacua.io.sources import ParquetSource, TableSource, translate_read_errors
from vacua.io.strings import find_column_indices, quote_text
from vacua.io.targets import find_labeled_rows, holds_booleans, infer_task, require_numeric_targets
from vacua.io.workbooks import WorkbookSource
from vacua.preprocessing.column_parsing import CellColumn, ColumnParser
from vacua.preprocessing.columns import Column
from vacua.preprocessing.errors import RowError


@dataclass(frozen=True)
class FileOptions:
    """The user's statements about a file, for what its contents cannot always show."""

    sheet: str | None = None
    encoding: str = "utf-8"
    decimal: str | None = None  # "." or ","
    date_order: str | None = None  # "day" or "month", whichever comes first
    clock: str | None = None  # "h:mm" or "m:ss", the format of 58:30
    first_year: int | None = None  # of the hundred years that two-digit years lie in
    quotes: str | None = None  # "literal" or "paired"
    missing: Sequence[str] = ()  # further texts that are missing values
    skip_missing_target: bool = False


@dataclass(frozen=True)
class ColumnRoles:
    """The user's statements about columns, by name. Each field is an option of `vacua fit`."""

    target: Sequence[str]
    task: str | None = None
    group: str | None = None
    time: str | None = None
    weight: str | None = None
    exposure: str | None = None
    loss: str = "auto"
    drop: Sequence[str] = ()
    number: Sequence[str] = ()
    date: Sequence[str] = ()
    text: Sequence[str] = ()
    match_case: bool | None = None

    @property
    def factor_names(self) -> dict[str, str]:
        """The names of the columns of weights and of exposures that are given, by role."""
        names = {WEIGHT: self.weight, EXPOSURE: self.exposure}
        return {role: name for role, name in names.items() if name is not None}

    @property
    def regression_option(self) -> str | None:
        """An option that is given and applies only to regression, or None."""
        if self.loss != "auto":
            return f"--loss {self.loss}"
        return None if self.exposure is None else "--exposure"

    def require_distinct_columns(self) -> None:
        """Raise a ValueError if a target has another role, or the weight is the exposure."""
        for name in self.target:
            if name in (*self.drop, self.group, self.time, self.weight, self.exposure):
                raise ValueError(
                    f"Column {quote_text(name)} is the target, and can have no other role."
                )
        if self.weight is not None and self.weight == self.exposure:
            raise ValueError(
                f"Column {quote_text(self.weight)} cannot be both the weight and the exposure. "
                "An exposure already weights its row."
            )


@dataclass
class TrainingTable:
    """A file as a fit takes it.

    Attributes:
        X: The input columns.
        y: The target columns.
        task: "regression" or "classification".
        specs: The kind and the format of every column that was parsed, by name.
        excluded_columns: The reason why each column is not an input, by name.
        leaky_columns: The inputs that alone almost determine a target.
        warnings: Messages for the user about what was skipped or assumed.
        separator: The character between the cells of a text file, or "".
        row_numbers: The number of each row in the file.
        groups: The code of each row's group, or None.
        times: The rank of each row's time among the distinct times, or None.
        time_values: Each row's time as a date or a number, or None.
        factors: The rows' weights and exposures, which are all positive.
        factor_names: The names of their columns, by role.
    """

    X: pd.DataFrame
    y: pd.DataFrame
    task: str
    specs: dict[str, Column]
    excluded_columns: dict[str, str]
    leaky_columns: list[str]
    warnings: list[str]
    separator: str
    row_numbers: np.ndarray
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    time_values: np.ndarray | None = None
    factors: RowFactors = field(default_factory=RowFactors)
    factor_names: dict[str, str] = field(default_factory=dict)


def open_table(path: Path, expected_names: Sequence[str], options: FileOptions) -> TableSource:
    """Open the file `path` with the `options`, by the format that its suffix names.

    The separator, the sheet and the header are those that best match the `expected_names`.

    Raises:
        ValueError: If the file is absent, empty, unreadable or of an unsupported format.
    """
    if not path.is_file():
        raise ValueError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers", ".zip", ".json"):
        raise ValueError(f"{path} is a {suffix} file. Save it as CSV, TSV, Parquet or xlsx.")
    with translate_read_errors(path):
        if suffix in (".xlsx", ".xlsm"):
            return WorkbookSource(path, expected_names, options.sheet)
        if suffix in (".parquet", ".pq"):
            return ParquetSource(path)
        return DelimitedSource(path, expected_names, options.encoding, options.quotes)


def read_training_file(
    path: Path, roles: ColumnRoles, options: FileOptions | None = None
) -> TrainingTable:
    """Read the inputs and the targets for a fit from `path`, given the `roles` and the `options`.

    Raises:
        ValueError: If the file is invalid, or ambiguous without a further option. The message
            names the column, any row, and the option.
    """
    options = options or FileOptions()
    source = open_table(path, roles.target, options)
    roles = _resolve_roles(roles, source)
    warnings = source.warnings
    columns = _parse_training_columns(source, roles, options)
    specs = columns.specs

    stated_task = roles.task
    if roles.regression_option:
        require_numeric_targets([specs[name] for name in roles.target], roles.regression_option)
        stated_task = "regression"  # even of two integers, such as counts of a rare event
    values, row_numbers = select_usable_rows(
        columns.values,
        columns.row_numbers,
        roles,
        warnings,
        skip_missing=options.skip_missing_target,
        allow_partial=True,
    )

    candidates = {
        name: column
        for name, column in values.items()
        if name not in roles.target and name not in columns.excluded
    }
    excluded = columns.excluded | column_selection.find_exclusions_by_value(
        candidates, columns.typed_names
    )

    task = infer_task({name: values[name] for name in roles.target}, specs, stated_task, warnings)
    if task == "classification" and specs[roles.target[0]].kind == "number":
        name = roles.target[0]  # its two integers become class labels
        specs[name] = Column(name, "text")
        values[name] = values[name].astype(np.int64).astype(str).astype(object)
    targets = {name: values[name] for name in roles.target}

    inputs = {name: column for name, column in candidates.items() if name not in excluded}
    column_selection.require_usable_inputs(path, inputs, excluded)
    inferred_inputs = {name: inputs[name] for name in inputs if name not in columns.typed_names}
    inferred_targets = {name: targets[name] for name in targets if name not in roles.number}
    check_sentinels(inferred_inputs, inferred_targets, warnings)
    warnings += column_selection.describe_identifiers(excluded, values)
    warnings += column_selection.describe_inferred_kinds(inferred_inputs, columns.cells)
    # A smooth series follows its time column, which is known whenever a forecast is needed.
    leaky_columns = [name for name in _find_leaky_columns(inputs, targets) if name != roles.time]
    if leaky_columns:
        warnings.append(column_selection.describe_leakage(leaky_columns))

    for name, reason in list(excluded.items()):
        # A separator at the end of each row leaves such a column, which is not worth reporting.
        if reason == column_selection.UNNAMED and pd.isna(values[name]).all():
            del excluded[name], specs[name]
    return TrainingTable(
        X=build_frame(values, [specs[name] for name in inputs]),
        y=build_frame(values, [specs[name] for name in targets]),
        task=task,
        specs=specs,
        excluded_columns=excluded,
        leaky_columns=leaky_columns,
        warnings=warnings,
        separator=source.separator,
        row_numbers=row_numbers,
        groups=_encode_split_column(roles.group, values, row_numbers, is_ordered=False),
        times=_encode_split_column(roles.time, values, row_numbers, is_ordered=True),
        time_values=None if roles.time is None else values[roles.time],
        factors=RowFactors.from_columns(values, roles.factor_names),
        factor_names=roles.factor_names,
    )


def select_usable_rows(
    values: Mapping[str, np.ndarray],
    row_numbers: np.ndarray,
    roles: ColumnRoles,
    warnings: list[str],
    *,
    skip_missing: bool,
    allow_partial: bool,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the columns' `values` and the `row_numbers` of the rows to fit or to test on.

    Totals and rows with a weight or an exposure of 0 are left out, with `warnings`. `skip_missing`
    and `allow_partial` are as in `find_labeled_rows`.
    """
    indices = np.flatnonzero(~totals.find_unlabeled_totals(values, row_numbers, warnings))
    is_labeled = find_labeled_rows(
        {name: values[name][indices] for name in roles.target},
        row_numbers[indices],
        warnings,
        skip_missing=skip_missing,
        allow_partial=allow_partial,
    )
    indices = indices[is_labeled]
    is_counted = find_counted_rows(
        {name: values[name][indices] for name in (*roles.target, *roles.factor_names.values())},
        roles.factor_names,
        roles.target,
        row_numbers[indices],
        warnings,
    )
    indices = indices[is_counted]
    return {name: column[indices] for name, column in values.items()}, row_numbers[indices]


def _resolve_roles(roles: ColumnRoles, source: TableSource) -> ColumnRoles:
    """Return the `roles` with each name spelled as the file spells it."""
    labels = source.labels

    def resolve_name(name: str) -> str:
        (index,) = find_column_indices([name], labels, str(source.path))
        return labels[index]

    def resolve_names(names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(map(resolve_name, names)))

    resolved = replace(
        roles,
        target=resolve_names(roles.target),
        drop=resolve_names(roles.drop),
        group=None if roles.group is None else resolve_name(roles.group),
        time=None if roles.time is None else resolve_name(roles.time),
        weight=None if roles.weight is None else resolve_name(roles.weight),
        exposure=None if roles.exposure is None else resolve_name(roles.exposure),
        number=resolve_names(roles.number),
        date=resolve_names(roles.date),
        text=resolve_names(roles.text),
    )
    resolved.require_distinct_columns()
    return resolved


@dataclass(frozen=True)
class _TrainingColumns:
    """The parsed columns of a training file, before any is excluded for its values."""

    cells: dict[str, pa.Array]
    values: dict[str, np.ndarray]
    specs: dict[str, Column]
    row_numbers: np.ndarray
    typed_names: set[str]  # of the columns whose kind was not inferred
    excluded: dict[str, str]  # the reasons that follow from roles and names


def _parse_training_columns(
    source: TableSource, roles: ColumnRoles, options: FileOptions
) -> _TrainingColumns:
    """Read all rows but the labeled totals, and parse every column that is not simply dropped."""
    labels = source.labels
    kinds = dict.fromkeys(roles.number, "number")
    kinds |= dict.fromkeys(roles.date, "date")
    kinds |= dict.fromkeys(roles.text, "text")
    if roles.task == "classification":
        kinds |= dict.fromkeys(roles.target, "text")
    excluded = dict.fromkeys(roles.drop, column_selection.DROPPED)
    if roles.group is not None:
        excluded[roles.group] = column_selection.GROUP
    for role, name in roles.factor_names.items():
        excluded[name] = column_selection.FACTOR_REASONS[role]

    # The cells of these must be valid even if they are not inputs.
    numeric_names = roles.time, *roles.factor_names.values()
    names = [
        name for name in labels if name not in roles.drop or name in (roles.group, *numeric_names)
    ]
    indices = find_column_indices(names, labels, str(source.path))
    batch = totals.remove_summary_rows(source.read_all(), labels, roles.text, source.warnings)
    cells = {name: batch.columns[j] for name, j in zip(names, indices, strict=True)}
    ordered_columns = {}
    for name, j in zip(names, indices, strict=True):
        if name in roles.target:
            if roles.task is None and holds_booleans(cells[name]):
                kinds.setdefault(name, "text")
        elif j in source.ordered_levels and kinds.setdefault(name, "text") == "text":
            levels = tuple(source.ordered_levels[j])
            ordered_columns[name] = Column(name, "text", levels, is_ordered=True)
        if name in kinds or name in roles.target or name in numeric_names:
            continue
        reason = column_selection.find_exclusion_by_name(name, bool(source.names[j]), cells[name])
        if reason is not None:
            excluded.setdefault(name, reason)
        if name in excluded:
            kinds[name] = "text"  # its cells need not be valid numbers

    specs, values = parse_file_columns(
        create_parser(source, options),
        [CellColumn(name, cells[name], batch.row_numbers, kinds.get(name, "")) for name in names],
        ordered_columns,
        roles.match_case,
    )
    return _TrainingColumns(
        cells=cells,
        values=values,
        specs=specs,
        row_numbers=batch.row_numbers,
        typed_names=set(kinds),
        excluded=excluded,
    )


def create_parser(source: TableSource, options: FileOptions) -> ColumnParser:
    """Return the parser of the cells of `source` under the `options`."""
    return ColumnParser(
        describe_remedy=describe_file_remedy,
        missing=options.missing,
        first_year=options.first_year,
        assumes_decimal_point=source.separator in ("", ","),
        stated_conventions={*filter(None, (options.decimal, options.date_order, options.clock))},
        warnings=source.warnings,
    )


def _find_leaky_columns(
    inputs: Mapping[str, np.ndarray], targets: Mapping[str, np.ndarray]
) -> list[str]:
    names = []
    for target in targets.values():
        names += screening.find_leaky_columns(inputs, target)
    return list(dict.fromkeys(names))


def build_frame(values: Mapping[str, np.ndarray], specs: Iterable[Column]) -> pd.DataFrame:
    """Return the `values` of the columns `specs` as a frame, with dates in their time zones."""
    columns = {}
    for spec in specs:
        column = values[spec.name]
        if column.dtype == object:
            # An explicit dtype keeps pandas from copying text into its own string type.
            column = pd.Series(column, dtype=object)
        elif spec.kind == "date" and spec.cell_format.time_zone:
            # Only local time is used, so it does not matter which of a repeated hour this takes.
            is_summer_time = np.ones(len(column), bool)
            column = pd.DatetimeIndex(column).tz_localize(
                spec.cell_format.time_zone, is_summer_time
            )
        columns[spec.name] = column
    return pd.DataFrame(columns)


def _encode_split_column(
    name: str | None, values: Mapping[str, np.ndarray], row_numbers: np.ndarray, is_ordered: bool
) -> np.ndarray | None:
    """Return the codes of the group or time column `name`, in sorted order if `is_ordered`."""
    if name is None:
        return None
    column = values[name]
    subject = f"Column {quote_text(name)}"
    is_missing = pd.isna(column)
    if is_missing.any():
        first_row = row_numbers[is_missing.argmax()]
        raise RowError(f"{subject} splits the rows, but is missing in row", first_row)
    if is_ordered and column.dtype == object:
        raise ValueError(
            f"{subject} must hold dates or numbers to order the rows, not text such as "
            f"{quote_text(column[0])}."
        )
    codes, unique_values = pd.factorize(column, sort=is_ordered)
    if len(unique_values) < 2:
        raise ValueError(f"{subject} has one value, so it cannot split the rows.")
    return codes
