"""Codecs, from which a schema is built. Each converts a value to JSON, and back."""

import zipfile
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np


class ArrayStore:
    """The numbered arrays of one file. An array that is used twice is stored once."""

    def __init__(self, archive: zipfile.ZipFile | None = None) -> None:
        self._archive = archive
        self._arrays: dict[int, np.ndarray] = {}
        self._indices_by_id: dict[int, int] = {}
        self._first_new_index = len(archive.namelist()) if archive else 0

    @property
    def byte_count(self) -> int:
        """The total size of the arrays."""
        return sum(array.nbytes for array in self._arrays.values())

    def list_headers(self) -> list[list[Any]]:
        """Return the dtype and the shape of each array, in the order of their indices."""
        return [_describe_header(array) for array in self._arrays.values()]

    def check_headers(self, headers: list[list[Any]]) -> None:
        """Raise ValueError unless the archive's arrays have these dtypes and shapes."""
        for index, expected in enumerate(headers):
            actual = _describe_header(self.get_array(index))
            if actual != expected:
                raise ValueError(f"{index}.npy has the dtype and shape {actual}, not {expected}")

    def add_array(self, array: np.ndarray) -> int:
        """Store `array`, and return its index."""
        new_index = self._first_new_index + len(self._indices_by_id)
        index = self._indices_by_id.setdefault(id(array), new_index)
        self._arrays[index] = array
        return index

    def get_array(self, index: int) -> np.ndarray:
        """Return the array at `index`, reading it from the archive on first use."""
        if index not in self._arrays and self._archive:
            with self._archive.open(f"{index}.npy") as member:
                self._arrays[index] = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # the checksum is verified at the end of the member
        return self._arrays[index]

    def write_arrays(self, archive: zipfile.ZipFile) -> None:
        """Write each array to `archive` as `<index>.npy`."""
        for index, array in self._arrays.items():
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _describe_header(array: np.ndarray) -> list[Any]:
    return [array.dtype.str, list(array.shape)]


type _Conversion = Callable[[Any, ArrayStore], Any]


class Codec(NamedTuple):
    """`write(value, arrays)` returns JSON, and `read(description, arrays)` the value again."""

    write: _Conversion
    read: _Conversion


class Renamed(NamedTuple):
    """A field that the code calls `attribute`, and the file something else."""

    attribute: str
    codec: Codec


class Computed(NamedTuple):
    """A field that is written from `get_value(record)`, and read under the file's name for it."""

    get_value: Callable[[Any], Any]
    codec: Codec


def make_scalar_codec(scalar_type: type) -> Codec:
    """Return a codec that converts to `scalar_type` in both directions."""
    return Codec(lambda value, _: scalar_type(value), lambda value, _: scalar_type(value))


STRING = make_scalar_codec(str)
FLOAT = make_scalar_codec(float)
INTEGER = make_scalar_codec(int)
BOOLEAN = make_scalar_codec(bool)
ARRAY = Codec(
    write=lambda array, arrays: arrays.add_array(array),
    read=lambda index, arrays: arrays.get_array(index),
)


def make_optional_codec(codec: Codec) -> Codec:
    """Return a codec for None or a value of `codec`."""

    def skip_none(convert: _Conversion) -> _Conversion:
        return lambda value, arrays: None if value is None else convert(value, arrays)

    return Codec(skip_none(codec.write), skip_none(codec.read))


def make_sequence_codec(codec: Codec, sequence_type: type = list) -> Codec:
    """Return a codec for a `sequence_type` of values of `codec`."""
    return Codec(
        write=lambda values, arrays: [codec.write(value, arrays) for value in values],
        read=lambda items, arrays: sequence_type(codec.read(item, arrays) for item in items),
    )


def make_record_codec(
    constructor: Callable[..., Any], /, **fields: Codec | Renamed | Computed
) -> Codec:
    """Return a codec for an object with these `fields`, which are read into `constructor`."""

    def write_record(record: Any, arrays: ArrayStore) -> dict[str, Any]:
        description = {}
        for key, field in fields.items():
            match field:
                case Computed(get_value, codec):
                    description[key] = codec.write(get_value(record), arrays)
                case Renamed(attribute, codec):
                    description[key] = codec.write(attrgetter(attribute)(record), arrays)
                case Codec():
                    description[key] = field.write(getattr(record, key), arrays)
        return description

    def read_record(description: dict[str, Any], arrays: ArrayStore) -> Any:
        arguments = {}
        for key, field in fields.items():
            codec = field if isinstance(field, Codec) else field.codec
            name = field.attribute.rpartition(".")[2] if isinstance(field, Renamed) else key
            arguments[name] = codec.read(description[key], arrays)
        return constructor(**arguments)

    return Codec(write_record, read_record)


def make_tagged_codec(write_object: _Conversion, object_codecs: dict[str, Codec]) -> Codec:
    """Return a codec for any value. All but a list or a scalar is {"is": tag, "of": content}.

    `write_object` describes a value that is not a container, and `object_codecs` read those by tag.
    """
    containers: dict[str, Callable[[Any], Any]] = {
        "dict": dict,
        "tuple": tuple,
        "objects": lambda items: np.array(items, object),
    }
    codecs = {"array": ARRAY} | object_codecs

    def write_value(value: Any, arrays: ArrayStore) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | range):
            return [write_value(item, arrays) for item in value]
        if isinstance(value, dict):
            return {"is": "dict", "of": write_value([list(pair) for pair in value.items()], arrays)}
        if isinstance(value, tuple):
            return {"is": "tuple", "of": write_value(list(value), arrays)}
        if not isinstance(value, np.ndarray):
            return write_object(value, arrays)
        if value.dtype == object:
            return {"is": "objects", "of": write_value(value.tolist(), arrays)}
        return {"is": "array", "of": arrays.add_array(value)}

    def read_value(description: Any, arrays: ArrayStore) -> Any:
        if isinstance(description, list):
            return [read_value(item, arrays) for item in description]
        if not isinstance(description, dict):
            return description
        tag, content = description["is"], description["of"]
        if tag in containers:
            return containers[tag](read_value(content, arrays))
        return codecs[tag].read(content, arrays)

    return Codec(write_value, read_value)
