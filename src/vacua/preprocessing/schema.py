"""The input columns of a table: inference of their types, and parsing of rows into floats."""

import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

from vacua.backends import require_memory
from vacua.preprocessing.columns import Column, infer_columns, is_castable_to_float
from vacua.preprocessing.errors import RowError, refuse_surrogates

type Table = pd.DataFrame | np.ndarray

# With fewer rows, boxing every cell as an object is faster than converting each column.
_SMALL_TABLE_ROWS = 128
_SAMPLE_ROWS = 1000
_MAX_MAGNITUDE = 1e150
_FIT_BYTES_PER_CELL = 64  # for the dense matrix, its parsed rows and their features


def fill_masked_values(values: Any) -> Any:
    """Return a masked array with NaN for its masked entries, and any other `values` unchanged."""
    if not (isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)):
        return values
    dtype = float if values.dtype.kind in "biuf" else object
    return np.ma.filled(values.astype(dtype), np.nan)


def convert_to_pandas(values: Any) -> Any:
    """Return a frame or a series of Polars or Arrow as one of pandas, and others unchanged."""
    polars = sys.modules.get("polars")
    if polars and isinstance(values, polars.Series):
        return convert_to_pandas(values.to_frame()).iloc[:, 0]
    if polars and isinstance(values, polars.DataFrame | polars.LazyFrame):
        values = values.collect() if isinstance(values, polars.LazyFrame) else values
        wide_integers = {polars.Int128, polars.UInt128}  # Arrow has no such types
        if not wide_integers.isdisjoint(values.dtypes):
            values = values.cast(dict.fromkeys(wide_integers, polars.Float64))
    return values.to_pandas() if hasattr(values, "to_pandas") else values


def _replace_arrow_dtypes(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with pandas' own dtypes for Arrow's string views and dictionaries.

    pandas has few operations on the first, and hides the order of the second.
    """
    if pd.ArrowDtype not in set(map(type, frame.dtypes.values)):
        return frame
    frame = frame.copy(deep=False)
    for j, dtype in enumerate(frame.dtypes):
        arrow_type = getattr(dtype, "pyarrow_dtype", pa.null())
        if pa.types.is_string_view(arrow_type) or pa.types.is_dictionary(arrow_type):
            frame.isetitem(j, pa.array(frame.iloc[:, j]).to_pandas().array)
    return frame


def _build_frame(rows: Table | list[Any]) -> pd.DataFrame:
    try:
        return pd.DataFrame(rows, copy=False)
    except UnicodeEncodeError:  # pandas' error names no column, and that of the parser does
        return pd.DataFrame(rows, dtype=object)


def convert_to_table(X: Any) -> Table:
    """Return X as a pandas frame or a two-dimensional array.

    Args:
        X: A frame, a Polars LazyFrame, an object with a `to_pandas` method, a list of mappings,
            a sparse matrix, a masked array, or anything that NumPy converts to an array.

    Raises:
        ValueError: If X is not two-dimensional.
        MemoryError: If X is sparse, and too large for a fit as a dense array.
    """
    if isinstance(X, pd.DataFrame):
        return _replace_arrow_dtypes(X)
    if sparse.issparse(X):
        require_memory(
            _FIT_BYTES_PER_CELL * math.prod(X.shape),
            f"A sparse matrix of shape {X.shape} is made dense, and so",
            "Reduce its columns first, as with sklearn.decomposition.TruncatedSVD.",
        )
        X = X.toarray()
    if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
        return _build_frame(list(X))
    X = convert_to_pandas(X)
    if isinstance(X, pd.DataFrame):
        return X
    X = fill_masked_values(X)
    array = np.asarray(X)
    if array.ndim != 2:
        raise ValueError(
            f"X must be a table of rows and columns, and has shape {array.shape}. Reshape your "
            "data with X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row."
        )
    if array.dtype.kind in "US":  # that conversion has turned any numbers into strings
        return np.asarray(X, object)
    return array


def select_columns(table: Table, indices: list[int]) -> dict[int, Any]:
    """Return the columns of `table` at `indices`, by index, as series or one-dimensional arrays."""
    if isinstance(table, np.ndarray):
        return {j: table[:, j] for j in indices}
    if 4 * len(indices) < table.shape[1]:
        return {j: table.iloc[:, j] for j in indices}
    # Iterating over a frame is several times as fast as indexing it.
    columns = [column for _, column in table.items()]
    return {j: columns[j] for j in indices}


def _get_column_names(table: Table) -> list[str] | None:
    """Return a frame's column names, or None for an array or a frame's default numbering."""
    if isinstance(table, np.ndarray):
        return None
    labels = table.columns.tolist()
    if labels == list(range(len(labels))):
        return None
    return [str(label) for label in labels]


def _has_fractions(frame: pd.DataFrame, targets: np.ndarray | None) -> bool:
    """Return whether the `targets` or the first rows of `frame` have a float that is no integer."""
    floats = frame.iloc[:_SAMPLE_ROWS].select_dtypes(float).to_numpy(float, na_value=0)
    arrays = [floats] if targets is None else [floats, targets]
    return any((np.abs(np.modf(array)[0]) > 0).any() for array in arrays)


class _IndicesByKind(NamedTuple):
    number: np.ndarray
    text: np.ndarray
    other: list[int]


@dataclass(frozen=True)
class Schema:
    """The input columns of a model.

    Attributes:
        columns: The name and type of each input column.
        has_column_names: Whether the training table had column names. If not, the names are x0,
            x1, …, and the columns of other tables are matched by position.
        has_integer_labels: Whether it was a frame with the labels 0, 1, …. Those are no names, but
            a frame that has them in another order is matched by them.
    """

    columns: list[Column]
    has_column_names: bool
    has_integer_labels: bool = False

    @classmethod
    def from_table(cls, table: Table, targets: np.ndarray | None = None) -> Schema:
        """Infer the schema of a training `table`, as `convert_to_table` returns it.

        Fractions in its numbers or in the `targets` show that the text 1,234 is an integer.

        Raises:
            ValueError: If the table has no columns, two with the same name, or an ambiguous one.
        """
        if not table.shape[1]:
            raise ValueError(
                f"X has no columns: 0 feature(s) (shape={table.shape}) while a minimum of 1 is "
                "required."
            )
        table_names = _get_column_names(table)
        names = table_names or [f"x{j}" for j in range(table.shape[1])]
        most_common_name, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"X has {count} columns named {most_common_name!r}.")
        frame = _build_frame(table)
        # Inspecting every column would be slow in a wide numeric table. A numeric dtype with a
        # value in the first row is enough to decide.
        is_numeric = np.array([dtype.kind in "biuf" for dtype in frame.dtypes])
        if is_numeric.any():
            with refuse_surrogates("X"):  # pandas hashes the categories of each categorical
                is_numeric &= frame.iloc[0].notna().to_numpy()
        undecided = select_columns(frame, np.flatnonzero(~is_numeric).tolist())
        has_text = any(values.dtype.kind in "OU" for values in undecided.values())
        has_fractions = has_text and _has_fractions(frame, targets)
        inferred = infer_columns({names[j]: undecided[j] for j in undecided}, has_fractions)
        return cls(
            columns=[inferred.get(name) or Column(name, "number") for name in names],
            has_column_names=table_names is not None,
            has_integer_labels=table_names is None and isinstance(table, pd.DataFrame),
        )

    @property
    def text_mask(self) -> np.ndarray:
        """A boolean for each column: whether it is parsed into category codes."""
        return np.array([column.kind == "text" for column in self.columns])

    @cached_property
    def _labels(self) -> list[str]:
        if self.has_column_names:
            return [column.name for column in self.columns]
        return [str(j) for j in range(len(self.columns))]

    def _get_labels(self, table: Table) -> list[str] | None:
        """Return the column labels of `table`, or None if its columns are matched by position."""
        if isinstance(table, np.ndarray) or not (self.has_column_names or self.has_integer_labels):
            return None
        names = _get_column_names(table)
        if names is None:
            labels = [str(j) for j in range(table.shape[1])]
            return labels if set(labels).issuperset(self._labels) else None
        return names if self.has_column_names or set(names) & set(self._labels) else None

    @cached_property
    def _indices_by_kind(self) -> _IndicesByKind:
        kinds = np.array([column.kind for column in self.columns])
        has_sentinels = np.array([bool(column.cell_format.missing) for column in self.columns])
        is_number = (kinds == "number") & ~has_sentinels
        is_text = kinds == "text"
        return _IndicesByKind(
            number=np.flatnonzero(is_number),
            text=np.flatnonzero(is_text),
            other=np.flatnonzero(~is_number & ~is_text).tolist(),
        )

    @cached_property
    def _code_getters(self) -> list[Callable[[object], int]]:
        return [column.category_index.get_code for column in self.columns if column.kind == "text"]

    def parse_table(self, X: Any, model_name: str = "the model") -> np.ndarray:
        """Parse X into one float for each cell: a number, days since 1970, or a category code.

        Args:
            X: Any table that `convert_to_table` accepts. Its columns are matched by name if both
                it and the schema have names, and otherwise by position.
            model_name: The model's name in error messages.

        Returns:
            An array of shape (rows, columns), with NaN for a missing number or date.

        Raises:
            ValueError: If a column is absent, or holds values of another kind.
            RowError: If a value is infinite or beyond ±1e150.
        """
        return self.parse_prepared_table(self.prepare_table(X, model_name))

    def prepare_table(self, X: Any, model_name: str) -> Table:
        """Return the schema's columns of X, in the container that is fastest to parse.

        This is the first half of `parse_table`, which describes X and `model_name`. One conversion
        to an array is far faster than one for each column, unless it boxes many cells.
        """
        # Reading a frame's dtypes would double the time for one row.
        is_small_frame = isinstance(X, pd.DataFrame) and len(X) < _SMALL_TABLE_ROWS
        table = X if is_small_frame else convert_to_table(X)
        labels = self._get_labels(table)
        if labels != self._labels:
            table = self.align_columns(table, model_name)
        if labels is None and self.has_column_names:
            warnings.warn(
                f"X does not have valid feature names, but {model_name} was fitted with feature "
                "names. Its columns are matched by position.",
                stacklevel=2,
            )
        if isinstance(table, np.ndarray):
            return table
        expects_only_numbers = len(self._indices_by_kind.number) == len(self.columns)
        if len(table) < _SMALL_TABLE_ROWS or (
            expects_only_numbers and all(dtype.kind in "biuf" for dtype in table.dtypes)
        ):
            try:
                array = table.to_numpy(None if expects_only_numbers else object)
            except pa.ArrowNotImplementedError:
                return _replace_arrow_dtypes(table)
            # One complex column makes all of them complex, and the error would name the wrong one.
            if array.dtype.kind != "c":
                return array
        return table

    def parse_prepared_table(self, table: Table) -> np.ndarray:
        """Return what `parse_table` does, for a `table` that `prepare_table` has returned."""
        raw = self._parse_cells(table)
        maximum = np.fmax.reduce(raw, None, initial=0)
        minimum = np.fmin.reduce(raw, None, initial=0)
        if maximum > _MAX_MAGNITUDE or minimum < -_MAX_MAGNITUDE:
            row, j = np.argwhere(np.abs(raw) > _MAX_MAGNITUDE)[0]
            problem = "an infinite value" if np.isinf(raw[row, j]) else "a value beyond ±1e150"
            raise RowError(f"Column {self.columns[j].name!r} has {problem}, at row", row)
        return raw

    def _parse_cells(self, table: Table) -> np.ndarray:
        """Return the cells as floats. An array's columns of one kind are parsed together."""
        raw = np.empty(table.shape)
        number_indices, text_indices, other_indices = self._indices_by_kind
        are_numbers_parsed = False
        are_texts_parsed = False
        if isinstance(table, np.ndarray):
            if table.dtype.kind in "biuf":
                raw[:] = table
                are_numbers_parsed = True
            else:
                numbers = table.take(number_indices, axis=1)
                if is_castable_to_float(numbers):
                    raw[:, number_indices] = numbers
                    are_numbers_parsed = True
            if len(text_indices) and 0 < len(table) < _SMALL_TABLE_ROWS:
                with suppress(TypeError):  # the column itself will report an unhashable cell
                    raw[:, text_indices] = [
                        [
                            get_code(cell)
                            for get_code, cell in zip(self._code_getters, row, strict=True)
                        ]
                        for row in table.take(text_indices, axis=1)
                    ]
                    are_texts_parsed = True
        pending_indices = list(other_indices)
        if not are_numbers_parsed:
            pending_indices += number_indices.tolist()
        if not are_texts_parsed:
            pending_indices += text_indices.tolist()
        for j, values in select_columns(table, sorted(pending_indices)).items():
            raw[:, j] = self.columns[j].parse_values(values)
        return raw

    def align_columns(self, table: Table, model_name: str) -> Table:
        """Return the schema's columns of `table`, in the schema's order.

        A level of a frame's index counts as a column. `model_name` is for error messages.

        Raises:
            ValueError: If a column is absent or repeated, or if the columns are matched by
                position and their number differs.
        """
        expected_names = self._labels
        actual_names = self._get_labels(table)
        if isinstance(table, pd.DataFrame) and actual_names and actual_names != expected_names:
            counts = Counter(actual_names)
            absent_names = [name for name in expected_names if name not in counts]
            index_levels = [name for name in table.index.names if name in absent_names]
            if index_levels:
                return self.align_columns(table.reset_index(index_levels), model_name)
            if absent_names:
                raise ValueError(
                    f"X lacks {len(absent_names)} of the columns that the model was fitted on: "
                    + ", ".join(map(repr, absent_names[:10]))
                )
            repeated_names = [name for name in expected_names if counts[name] > 1]
            if repeated_names:
                raise ValueError(f"X has more than one column named {repeated_names[0]!r}.")
            indices = {name: j for j, name in enumerate(actual_names)}
            return table.take([indices[name] for name in expected_names], axis=1)
        if table.shape[1] != len(expected_names):
            raise ValueError(
                f"X has {table.shape[1]} features, but {model_name} is expecting "
                f"{len(expected_names)} features as input."
            )
        return table
