"""Reading the tables that the options name, and checking output paths against them."""

import os
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vacua.estimators.losses import resolve_loss
from vacua.io.atomic import require_writable
from vacua.io.model_inputs import FactorColumn, LabeledRows, ModelInputReader
from vacua.io.reading import ColumnRoles, FileOptions, TrainingTable, read_training_file
from vacua.io.row_factors import EXPOSURE, WEIGHT
from vacua.io.strings import format_count, quote_text
from vacua.preprocessing.cell_formats import CONVENTIONS, CellFormat
from vacua.preprocessing.columns import Column
from vacua.preprocessing.errors import RowError
from vacua.preprocessing.spellings import NON_MISSING_SPELLINGS
from vacua.report.inspection import (
    get_class_labels,
    get_fit_record,
    get_target_names,
    has_exposure,
    is_classifier,
)

_DECIMAL_MARKS = {"point": ".", "comma": ","}
_CANONICAL_INTEGER = r"0|-?[1-9][0-9]{0,17}"  # fits in int64, and prints as it was written


def require_safe_outputs(
    output_paths: Sequence[Path | None], input_paths: Sequence[Path | None]
) -> None:
    """Check, before any work, that each of `output_paths` can be written. None is skipped.

    Raises:
        ValueError: If an output would overwrite one of `input_paths` or another output.
    """
    used_paths = [path for path in input_paths if path]
    for output_path in filter(None, output_paths):
        require_writable(output_path)
        for used_path in used_paths:
            if _is_same_file(output_path, used_path):
                raise ValueError(
                    f"Writing {output_path} would overwrite {used_path}. Choose another name."
                )
        used_paths.append(output_path)


def _is_same_file(first: Path, second: Path) -> bool:
    """Detect hard links between existing files, and equal paths of files that may not exist."""
    if first.exists() and second.exists() and first.samefile(second):
        return True
    return os.path.realpath(first) == os.path.realpath(second)


def build_file_options(options: Namespace, fit_record: dict[str, Any] | None = None) -> FileOptions:
    """Return the parsing options in `options`, with defaults from a model's `fit_record`."""
    fit_record = fit_record or {}
    first_year = fit_record.get("first_year")
    missing_spellings = [*options.missing, *fit_record.get("missing", ())]
    if fit_record and "first_year" not in fit_record:
        # The training file of a model of format 1 was parsed with these fixed conventions.
        first_year = CellFormat().first_year
        missing_spellings += NON_MISSING_SPELLINGS
    return FileOptions(
        sheet=options.sheet,
        encoding=options.encoding,
        decimal=_DECIMAL_MARKS.get(options.decimal),
        date_order=options.date_order,
        clock=options.clock,
        first_year=options.first_year or first_year,
        quotes=options.quotes,
        missing=missing_spellings,
        skip_missing_target=options.skip_missing_target,
    )


def read_training_table(options: Namespace) -> TrainingTable:
    """Read the table that `options` names, with the column roles that they set."""
    roles = ColumnRoles(
        **{field.name: getattr(options, field.name) for field in fields(ColumnRoles)}
    )
    table = read_training_file(options.table, roles, build_file_options(options))
    _require_supported_targets(table.y, table.row_numbers, roles.loss)
    # The reader has decided which columns are text. The estimator takes a categorical literally.
    dtypes = {
        spec.name: pd.CategoricalDtype(spec.categories, True) if spec.is_ordered else "category"
        for spec in (table.specs[name] for name in table.X)
        if spec.kind == "text"
    }
    return replace(table, X=table.X.astype(dtypes))


def _require_supported_targets(y: pd.DataFrame, row_numbers: np.ndarray, loss: str) -> None:
    """Raise a RowError for the first row whose target lies outside the support of `loss`."""
    likelihood = resolve_loss(loss)
    if not likelihood.has_log_link:
        return
    values = y.to_numpy(float)
    is_invalid = ~likelihood.is_in_support(values) & ~np.isnan(values)
    if is_invalid.any():
        index, j = np.argwhere(is_invalid)[0]
        requirement = "at least 0" if likelihood.is_in_support(np.zeros(1)) else "positive"
        raise RowError(
            f"The target {quote_text(y.columns[j])} is {values[index, j]:g} in row",
            row_numbers[index],
            f", but --loss {loss} needs targets that are {requirement}.",
        )


def prepare_targets(table: TrainingTable) -> pd.Series | pd.DataFrame:
    """Return the targets of `table` as an estimator's y. Integer class labels become integers."""
    if len(table.y.columns) > 1:
        return table.y
    y = table.y.iloc[:, 0]
    is_classification = table.task == "classification"
    if is_classification and pd.Series(y.unique()).str.fullmatch(_CANONICAL_INTEGER).all():
        return y.astype(int)
    return y


def build_reading_record(table: TrainingTable, options: Namespace) -> dict[str, Any]:
    """Return what a model must store to parse new files as `options` parsed `table`."""
    specs = [table.specs[name] for name in (*table.X, *table.y, *table.factor_names.values())]
    formats = {spec.name: spec.cell_format for spec in specs}
    conventions = {cell_format.convention for cell_format in formats.values()} - {""}
    return {
        "units": {
            name: cell_format.unit for name, cell_format in formats.items() if cell_format.unit
        },
        "lenient": [name for name, cell_format in formats.items() if cell_format.is_lenient],
        "missing": options.missing,
        "match_case": bool(options.match_case),
        "first_year": options.first_year,
        "conventions": [table.separator, *sorted(conventions)],
        **table.factor_names,
    }


def store_cell_formats(model: Any, table: TrainingTable) -> None:
    """Make `model` parse text as the file of `table` was parsed, in Python too."""
    columns = []
    for column in model.encoder_.columns:
        spec = table.specs[column.name]
        columns.append(
            replace(column, cell_format=spec.cell_format, normalization=spec.normalization)
        )
    model._replace_encoder(columns=columns)


def _apply_reading_record(column: Column, fit_record: dict[str, Any]) -> Column:
    """Return `column` with what `fit_record` says of its cells in the training file.

    The targets need that, and the inputs in a model file of format 1 or 2.
    """
    _, *file_conventions = fit_record.get("conventions", [","])
    conventions = set(file_conventions).intersection(CONVENTIONS.get(column.kind, ()))
    file_convention = conventions.pop() if len(conventions) == 1 else ""
    cell_format = replace(
        column.cell_format,
        unit=fit_record.get("units", {}).get(column.name, column.cell_format.unit),
        convention=column.cell_format.convention or file_convention,
        is_lenient=column.name in fit_record.get("lenient", ()),
    )
    normalization = "spacing" if fit_record.get("match_case") else column.normalization
    return replace(column, cell_format=cell_format, normalization=normalization)


def resolve_factor_columns(
    model: Any, stated_names: Mapping[str, str | None], required_roles: Sequence[str] = ()
) -> list[FactorColumn]:
    """Return the columns of weights or of exposures to read for `model`.

    Args:
        model: A fitted estimator.
        stated_names: For each role, the column that an option names, or None for the model's own.
        required_roles: The roles for which a file must have the model's own column.

    Raises:
        ValueError: If an exposure is named for a classifier.
    """
    if stated_names.get(EXPOSURE) is not None and is_classifier(model):
        raise ValueError("--exposure is for regression, but the model is a classifier.")
    fit_record = get_fit_record(model)
    columns = []
    for role, stated_name in stated_names.items():
        fitted_name = fit_record.get(role)
        name = fitted_name if stated_name is None else stated_name
        if name is not None:
            # Under any name, the column must have the unit that it had in training.
            spec = _apply_reading_record(Column(fitted_name or name, "number"), fit_record)
            is_required = stated_name is not None or role in required_roles
            columns.append(FactorColumn(role, replace(spec, name=name), is_required))
    return columns


def create_input_reader(
    model: Any, options: Namespace, factor_columns: Sequence[FactorColumn] = ()
) -> ModelInputReader:
    """Return a reader of the inputs of `model` and the `factor_columns`, under the `options`."""
    fit_record = get_fit_record(model)
    return ModelInputReader(
        specs=[_apply_reading_record(column, fit_record) for column in model.encoder_.columns],
        options=build_file_options(options, fit_record),
        has_column_names=model.encoder_.has_column_names,
        separator=fit_record.get("conventions", [","])[0],
        factor_columns=factor_columns,
    )


def read_test_set(model: Any, options: Namespace) -> LabeledRows:
    """Return the rows of `options.table` on which to evaluate `model`.

    Raises:
        ValueError: If --target names another number of columns than the model predicts, the
            model's exposure is absent, or a target lies outside the support of its loss.
    """
    fitted_names = get_target_names(model)
    target_names = options.target or fitted_names
    if len(target_names) != len(fitted_names):
        raise ValueError(
            f"The model predicts {format_count(len(fitted_names), 'target')}, and --target names "
            f"{len(target_names)}."
        )
    labels = get_class_labels(model)
    kind = "text" if labels else "number"
    fit_record = get_fit_record(model)
    target_specs = [
        _apply_reading_record(Column(name, kind, tuple(labels)), fit_record)
        for name in target_names
    ]
    stated_names = {WEIGHT: options.weight, EXPOSURE: options.exposure}
    factor_columns = resolve_factor_columns(model, stated_names, required_roles=[EXPOSURE])
    reader = create_input_reader(model, options, factor_columns)
    rows = reader.read_labeled_rows(options.table, target_specs)
    if has_exposure(model) and rows.factors.exposures is None:
        raise ValueError("The model was fitted with an exposure. Name its column with --exposure.")
    if not labels:
        _require_supported_targets(rows.y, rows.row_numbers, model.loss)
    return rows
