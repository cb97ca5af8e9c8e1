"""Reading of a new file into the input columns of a fitted model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vacua.io import totals
from vacua.io.column_parsing import parse_file_columns
from vacua.io.layout import NUMBER_PATTERN
from vacua.io.reading import (
    ColumnRoles,
    FileOptions,
    build_frame,
    create_parser,
    open_table,
    select_usable_rows,
)
from vacua.io.row_factors import EXPOSURE, WEIGHT, RowFactors, require_valid_factors
from vacua.io.sources import CellBatch, TableSource, translate_read_errors
from vacua.io.strings import find_column_indices, quote_text
from vacua.preprocessing.column_parsing import CellColumn
from vacua.preprocessing.columns import Column
from vacua.preprocessing.spellings import normalize_key

_ABSENT_FACTOR_EFFECTS = {
    WEIGHT: "every row has weight 1",
    EXPOSURE: "the predictions are for an exposure of 1",
}


class FactorColumn(NamedTuple):
    """The `spec` of a column whose `role` is "weight" or "exposure", which a file may lack."""

    role: str
    spec: Column
    is_required: bool


class InputBatch(NamedTuple):
    """Some rows of a file: their `cells`, the model's inputs, and any weights and exposures."""

    cells: CellBatch
    X: pd.DataFrame
    factors: RowFactors


class LabeledRows(NamedTuple):
    """The rows of a test file, with their numbers in it, and the warnings from reading it."""

    X: pd.DataFrame
    y: pd.DataFrame
    factors: RowFactors
    row_numbers: np.ndarray
    warnings: list[str]


class _OpenedFile(NamedTuple):
    source: TableSource
    parse_batch: Callable[[CellBatch], dict[str, np.ndarray]]
    factor_names: dict[str, str]  # by role, of those that the file has


@dataclass
class ModelInputReader:
    """Reads new files as the training file was read.

    Attributes:
        specs: The model's input columns.
        options: The user's statements about the new files.
        has_column_names: False for a model that was fitted on an array. A file with the right
            number of columns is then matched by position, unless it has the generated names.
        separator: That of the training file. The columns' conventions apply to files that have it.
        factor_columns: The columns of weights and of exposures to read.
    """

    specs: Sequence[Column]
    options: FileOptions = field(default_factory=FileOptions)
    has_column_names: bool = True
    separator: str = ","
    factor_columns: Sequence[FactorColumn] = ()

    def stream_batches(self, path: Path) -> tuple[TableSource, Iterator[InputBatch]]:
        """Open `path`, and return it with an iterator over its batches."""
        source, parse_batch, factor_names = self._open_source(path, self.specs)

        def read_batch(batch: CellBatch) -> InputBatch:
            values = parse_batch(batch)
            for role, name in factor_names.items():
                require_valid_factors(role, name, values[name], batch.row_numbers)
            factors = RowFactors.from_columns(values, factor_names)
            return InputBatch(batch, build_frame(values, self.specs), factors)

        return source, map(read_batch, source.iter_batches())

    def read_labeled_rows(self, path: Path, target_specs: Sequence[Column]) -> LabeledRows:
        """Read the inputs and the targets `target_specs` from `path`, without summary rows."""
        specs = [*self.specs, *target_specs]
        source, parse_batch, factor_names = self._open_source(path, specs)
        roles = ColumnRoles(
            target=[spec.name for spec in target_specs],
            weight=factor_names.get(WEIGHT),
            exposure=factor_names.get(EXPOSURE),
        )
        roles.require_distinct_columns()
        # In these columns, training has shown that a label such as Total is a category.
        categorical_keys = {
            normalize_key(spec.name) for spec in specs if totals.has_summary_label(spec.categories)
        }
        labels = source.labels
        categorical_names = [name for name in labels if normalize_key(name) in categorical_keys]
        batch = totals.remove_summary_rows(
            source.read_all(), labels, categorical_names, source.warnings
        )
        values, row_numbers = select_usable_rows(
            parse_batch(batch),
            batch.row_numbers,
            roles,
            source.warnings,
            skip_missing=self.options.skip_missing_target,
            allow_partial=False,
        )
        return LabeledRows(
            X=build_frame(values, self.specs),
            y=build_frame(values, target_specs),
            factors=RowFactors.from_columns(values, factor_names),
            row_numbers=row_numbers,
            warnings=source.warnings,
        )

    def _open_source(self, path: Path, specs: Sequence[Column]) -> _OpenedFile:
        """Open `path`, to parse the columns `specs` and the factor columns that it has."""
        names = [spec.name for spec in specs]
        source = open_table(path, names, self.options)
        factor_specs = self._find_factor_specs(source)
        # A model from Python may have its exposure among its inputs too.
        specs = [*specs, *(spec for spec in factor_specs.values() if spec.name not in names)]
        indices = self._match_columns([spec.name for spec in specs], source)
        parser = create_parser(source, self.options)
        columns = {spec.name: self._adapt_column(spec, source) for spec in specs}

        def parse_batch(batch: CellBatch) -> dict[str, np.ndarray]:
            cell_columns = [
                CellColumn(c.name, batch.columns[j], batch.row_numbers, c.kind, c.cell_format)
                for c, j in zip(columns.values(), indices, strict=True)
            ]
            with translate_read_errors(path):
                return parse_file_columns(parser, cell_columns, columns)[1]

        factor_names = {role: spec.name for role, spec in factor_specs.items()}
        return _OpenedFile(source, parse_batch, factor_names)

    def _find_factor_specs(self, source: TableSource) -> dict[str, Column]:
        """Return the factor columns of `source` by role, and warn of absent optional ones."""
        keys = set(map(normalize_key, source.labels))
        specs = {}
        for role, spec, is_required in self.factor_columns:
            if normalize_key(spec.name) in keys:
                specs[role] = spec
                continue
            absence = f"{source.path} has no column {quote_text(spec.name)} for the {role}"
            remedy = f"--{role} COLUMN names another."
            if is_required:
                raise ValueError(f"{absence}. {remedy}")
            source.warnings.append(f"{absence}, so {_ABSENT_FACTOR_EFFECTS[role]}. {remedy}")
        return specs

    def _adapt_column(self, column: Column, source: TableSource) -> Column:
        """Return the model's `column` as it applies to `source`, under the options."""
        cell_format = replace(
            column.cell_format,
            convention=column.cell_format.convention if source.separator == self.separator else "",
            missing=(*column.cell_format.missing, *self.options.missing),
        )
        # A file spells its categories less consistently than a categorical does.
        normalization = "spacing" if column.normalization == "spacing" else "case"
        return replace(column, cell_format=cell_format, normalization=normalization)

    def _match_columns(self, names: list[str], source: TableSource) -> list[int]:
        """Return the index in the file of each of `names`: the inputs, and then any others."""
        labels = source.labels
        if self.has_column_names or len(labels) != len(names) or names[0] in labels:
            return find_column_indices(names, labels, str(source.path))
        input_count = len(self.specs)
        default_numbering = [str(j) for j in range(input_count)]
        if all(map(NUMBER_PATTERN.fullmatch, labels)) and labels[:input_count] != default_numbering:
            raise ValueError(
                f"{source.path} starts with a row of numbers. Add a row of column names."
            )
        target_indices = find_column_indices(names[input_count:], labels, str(source.path))
        return [j for j in range(len(labels)) if j not in target_indices] + target_indices
