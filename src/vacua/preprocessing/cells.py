"""Operations on whole columns of cells, as Arrow arrays."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vacua.preprocessing.cell_parsing import NUMBER_PATTERNS
from vacua.preprocessing.spellings import MISSING_NUMBER_SPELLINGS

_MIN_CAST_CELLS = 16  # fewer texts are parsed faster one by one
_PROBE_CELLS = 50  # most columns that fail a test do so within this many cells
_NULL_TEXT = pa.scalar(None, pa.string())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


def format_cell(cell: Any) -> str:
    """Return a `cell` of any type as text that is parsed back to its value."""
    if not isinstance(cell, float):
        return str(cell)
    text = repr(float(cell)).removesuffix(".0")
    # Among text cells, the point of 1.234 could be a thousands mark, and that of 1.2340 cannot.
    return text + "0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text) else text


def is_nested_or_binary(dtype: pa.DataType) -> bool:
    """Return whether cells of type `dtype` are lists or bytes, and not numbers, dates or text."""
    is_binary = pa.types.is_fixed_size_binary(dtype) or dtype in _BINARY_TYPES
    return is_binary or pa.types.is_nested(dtype)


def cast_to_text(cells: pa.Array) -> pa.Array:
    """Return `cells` of any Arrow type as strings."""
    if cells.type == pa.string():
        return cells
    needs_python = pa.types.is_duration(cells.type) or isinstance(cells.type, pa.BaseExtensionType)
    if not (needs_python or is_nested_or_binary(cells.type)):
        return cells.cast(pa.string())
    values = cells.to_pylist()  # an extension type, such as UUID, formats its own values
    values = [v.decode(errors="backslashreplace") if isinstance(v, bytes) else v for v in values]
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def factorize_cells(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """Return the distinct texts of `cells`, with "" for null, and each cell's index among them."""
    encoded = cast_to_text(cells).dictionary_encode(null_encoding="encode")
    return [text or "" for text in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()


def nullify_missing(cells: pa.Array, missing: Collection[str]) -> pa.Array:
    """Return `cells` as trimmed strings, with null for the lowercase spellings in `missing`."""
    texts = pc.utf8_trim_whitespace(cast_to_text(cells))
    is_missing = pc.is_in(pc.utf8_lower(texts), pa.array(missing, pa.string()))
    return pc.if_else(is_missing, _NULL_TEXT, texts)


def match_all(
    cells: pa.Array, pattern: str, missing: Collection[str] = MISSING_NUMBER_SPELLINGS
) -> bool:
    """Return whether some `cells` are not null or `missing`, and all of those match `pattern`."""
    for subset, min_count in ((cells[:_PROBE_CELLS], 0), (cells, 1)):
        texts = nullify_missing(subset, missing) if missing else subset
        if not pc.all(pc.match_substring_regex(texts, pattern), min_count=min_count).as_py():
            return False
    return True


def _cast_texts(texts: pa.Array, type_name: str) -> pa.Array:
    """Return `texts` as the Arrow type `type_name` if all can be cast, and otherwise unchanged."""
    with suppress(pa.ArrowInvalid):
        texts[:_PROBE_CELLS].cast(type_name)  # a cast that fails is slow, so try a few first
        return texts.cast(type_name)
    return texts


def cast_iso_dates(cells: pa.Array, missing: Collection[str]) -> pa.Array:
    """Return text `cells` as timestamps if all are ISO 8601 without offsets, or else as text.

    This is ten times as fast as `parse_date`. The lowercase texts in `missing` give null.
    """
    is_long_text = cells.type == pa.string() and len(cells) >= _MIN_CAST_CELLS
    return _cast_texts(nullify_missing(cells, missing), "timestamp[us]") if is_long_text else cells


def cast_numbers(cells: pa.Array, missing: Collection[str]) -> np.ndarray | None:
    """Return the values (2, cells) under a decimal point and a comma, if all are plain numbers.

    These are the values of `parse_number`, which takes tens of times as long on a long column.
    A duration is in seconds, and the lowercase texts in `missing` give NaN.
    """
    if pa.types.is_duration(cells.type):
        return np.tile(np.asarray(cells) / np.timedelta64(1, "s"), (2, 1))
    if pa.types.is_decimal(cells.type):
        cells = cast_to_text(cells).cast(pa.float64())
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return np.array([cells, cells], float)
    if len(cells) < _MIN_CAST_CELLS:
        return None
    texts = nullify_missing(cells, missing)
    candidates = np.full((2, len(cells)), np.nan)
    if (numbers := _cast_texts(texts, "float64")) is not texts:
        candidates[0] = numbers
        if not pc.any(pc.match_substring(texts, ".")).as_py():
            return candidates[[0, 0]]
    for values, (mark, other_mark) in zip(candidates, (".,", ",."), strict=True):
        if np.isnan(values).all() and match_all(texts, NUMBER_PATTERNS[mark].pattern, missing=()):
            digits = pc.replace_substring_regex(texts, f"[{other_mark} ']", "")
            values[:] = pc.replace_substring(digits, ",", ".").cast(pa.float64())
    return None if np.isnan(candidates).all() else candidates
