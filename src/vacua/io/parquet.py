"""Reading of a Parquet file or directory by row groups, with one type for each column."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote

import pandas as pd
import pyarrow as pa
from pyarrow import dataset

# The types that a Hive partition key may have, in order of preference.
_PARTITION_KEY_TYPES = (
    pa.int64(),
    pa.float64(),
    pa.date32(),
    *(pa.timestamp(unit) for unit in ("s", "ms", "us", "ns")),
)
# pandas stores an index as a column, with this prefix if the index has no name.
_UNNAMED_INDEX_PREFIX = "__index_level_"


@dataclass(frozen=True)
class RowGroup:
    """One row group of a Parquet file.

    Attributes:
        fragment: A PyArrow fragment that holds this row group alone.
        partition_keys: The column values that the file's directory names give, as in `store=A7`.
    """

    fragment: Any
    partition_keys: dict[str, Any]

    def __len__(self) -> int:
        return self.fragment.row_groups[0].num_rows

    def read_frame(self, schema: pa.Schema) -> pd.DataFrame:
        """Return the columns of `schema`, cast to its types. An absent column is all null."""
        stored_names = set(self.fragment.physical_schema.names)
        selected_names = [name for name in schema.names if name in stored_names]
        stored_table = self.fragment.to_table(columns=selected_names)
        columns = []
        for field in schema:
            if field.name in stored_names:
                column = stored_table[field.name]
            else:
                column = pa.repeat(self.partition_keys.get(field.name), len(self))
            if column.null_count == len(self):
                columns.append(pa.nulls(len(self), field.type))
            else:
                columns.append(column.cast(field.type))
        return pa.table(columns, schema=schema).to_pandas()


class _StoredField(NamedTuple):
    """A column as one file stores it."""

    field: pa.Field
    file: Any


def list_row_groups(source: Any) -> tuple[list[RowGroup], pa.Schema]:
    """Return the row groups of `source` in order, and the schema to read them with.

    Args:
        source: A path, or a PyArrow dataset, which keeps its own order, columns and partition keys.

    Raises:
        ValueError: If the files store a column with incompatible types.
    """
    is_dataset = isinstance(source, dataset.Dataset)
    fragments = list(source.get_fragments()) if is_dataset else _list_fragments(source)
    scan_options = source.format.default_fragment_scan_options if is_dataset else None
    # Spark's INT96 dates are read as nanoseconds by default, which overflow after the year 2262.
    file_format = dataset.ParquetFileFormat(
        coerce_int96_timestamp_unit="us", default_fragment_scan_options=scan_options
    )
    files = [file_format.make_fragment(item.path, item.filesystem) for item in fragments]
    keys_by_file = [dataset.get_partition_keys(item.partition_expression) for item in fragments]

    stored_fields: dict[str, list[_StoredField]] = defaultdict(list)
    for file in files:
        for field in file.physical_schema:
            stored_fields[field.name].append(_StoredField(field, file))
    if is_dataset:
        column_types = _resolve_dataset_types(source.schema, fragments, stored_fields)
    else:
        column_types = _resolve_path_types(fragments, keys_by_file, stored_fields)

    row_groups = [
        RowGroup(fragment, partition_keys)
        for file, partition_keys in zip(files, keys_by_file, strict=True)
        for fragment in file.split_by_row_group()
    ]
    schema = pa.schema(
        (name, column_type)
        for name, column_type in column_types.items()
        if not name.startswith(_UNNAMED_INDEX_PREFIX)
    )
    return row_groups, schema


def _resolve_dataset_types(
    schema: pa.Schema, fragments: Sequence[Any], stored_fields: Mapping[str, list[_StoredField]]
) -> dict[str, pa.DataType]:
    """Keep the types that the user chose, and unify those inferred from the first file alone."""
    inferred_fields = set(fragments[0].physical_schema if fragments else ())
    column_types = {}
    for field in schema:
        if field in inferred_fields:
            column_types[field.name] = _unify_types(stored_fields[field.name])
        else:
            column_types[field.name] = field.type
    return column_types


def _resolve_path_types(
    fragments: Sequence[Any],
    keys_by_file: Sequence[dict[str, Any]],
    stored_fields: Mapping[str, list[_StoredField]],
) -> dict[str, pa.DataType]:
    """Return the types of the stored columns, and then of the partition keys in path order."""
    column_types = {name: _unify_types(fields) for name, fields in stored_fields.items()}
    key_names = {name for keys in keys_by_file for name in keys} - set(column_types)
    for name in sorted(key_names, key=lambda name: (fragments[0].path.rfind(f"{name}="), name)):
        key_texts = pa.array([keys.get(name) for keys in keys_by_file], pa.string())
        column_types[name] = _infer_key_type(key_texts)
    return column_types


def _list_fragments(path: Any) -> list[Any]:
    """Return the files under `path` in natural order, with their partition keys as text."""
    file_paths = dataset.dataset(path, pa.schema([])).files
    key_names = {
        unquote(name)
        for file_path in file_paths
        for name in re.findall(r"([^/=]+)=[^/]*/", file_path)
    }
    key_schema = pa.schema(dict.fromkeys(key_names, pa.string()))
    partitioning = dataset.HivePartitioning(key_schema)
    fragments = dataset.dataset(path, key_schema, partitioning=partitioning).get_fragments()
    return sorted(fragments, key=lambda fragment: _make_natural_sort_key(fragment.path))


def _make_natural_sort_key(path: str) -> list[int | str]:
    """Return a key that sorts `part-2` before `part-10`."""
    tokens = re.split(r"([0-9]+)", path)
    return [int(token) if i % 2 else token for i, token in enumerate(tokens)]


def _infer_key_type(key_texts: pa.Array) -> pa.DataType:
    """Return a type that round-trips every key's text, so that `store=01` does not become 1."""
    for key_type in _PARTITION_KEY_TYPES:
        with suppress(pa.ArrowInvalid):
            if key_texts.cast(key_type).cast(pa.string()).equals(key_texts):
                return key_type
    return pa.string()


def _unify_types(stored_fields: Sequence[_StoredField]) -> pa.DataType:
    """Return one type for a column, from its field in each file that stores it."""
    name = stored_fields[0].field.name
    if len({stored.field.type for stored in stored_fields}) > 1:
        # In a file where the column is all null, its type is an arbitrary choice of the writer.
        has_value = dataset.field(name).is_valid()
        nonempty_fields = [stored for stored in stored_fields if stored.file.count_rows(has_value)]
        stored_fields = nonempty_fields or stored_fields[:1]

    types = {stored.field.type for stored in stored_fields}
    if not all(map(pa.types.is_dictionary, types)):
        types = {item.value_type if pa.types.is_dictionary(item) else item for item in types}
    try:
        schemas = [pa.schema({name: column_type}) for column_type in types]
        return pa.unify_schemas(schemas, promote_options="permissive").field(name).type
    except pa.ArrowTypeError, pa.ArrowInvalid:
        type_names = " and ".join(sorted(map(str, types)))
        raise ValueError(
            f"Column {name!r} has different types in the parts: {type_names}."
        ) from None
