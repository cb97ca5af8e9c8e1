"""The model file: a zip of one JSON description and NumPy arrays. Reading it runs no code."""

import json
import zipfile
from os import PathLike
from pathlib import Path

from vacua.io.atomic import replace_atomically
from vacua.storage.codecs import ArrayStore
from vacua.storage.format2 import upgrade_format2
from vacua.storage.model_checks import check_model
from vacua.storage.schema import SAVED_MODEL, SavedModel

__all__ = ["VERSION", "SavedModel", "read_model", "write_model"]

VERSION = 3
MAX_MODEL_BYTES = 16 * 10**9


class _UnsupportedFileError(ValueError):
    """A model file that may be intact, but that this release cannot read."""


def write_model(saved: SavedModel, path: str | PathLike[str]) -> None:
    """Write `saved` to `path` in the current format, replacing any earlier file atomically."""
    arrays = ArrayStore()
    description = {"format": "vacua", "version": VERSION} | SAVED_MODEL.write(saved, arrays)
    text = json.dumps(description | {"arrays": arrays.list_headers()})
    _check_size(len(text) + arrays.byte_count, "This model")
    with (
        replace_atomically(path, is_private=not saved.ensemble.is_compressed) as temporary,
        zipfile.ZipFile(temporary, "w") as archive,
    ):
        archive.writestr(zipfile.ZipInfo("model.json"), text)
        arrays.write_arrays(archive)


def read_model(path: str | PathLike[str]) -> SavedModel:
    """Return the model at `path`, migrated from any earlier format.

    Raises:
        ValueError: The file is damaged, too large, or from a newer release.
    """
    with open(path, "rb") as file:
        try:
            file_size = Path(path).stat().st_size
            _check_size(file_size, str(path))
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > file_size:
                    raise ValueError("it claims to hold more than its own size")
                saved = _read_archive(archive, str(path))
            check_model(saved)
            return saved
        except _UnsupportedFileError, MemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            message = f"{path} is damaged, or is not a vacua model file ({cause})."
            raise ValueError(message) from error


def _check_size(byte_count: int, subject: str) -> None:
    if byte_count > MAX_MODEL_BYTES:
        raise _UnsupportedFileError(
            f"{subject} takes {byte_count / 1e9:.1f} GB, "
            f"and the limit is {MAX_MODEL_BYTES / 1e9:g} GB."
        )


def _read_archive(archive: zipfile.ZipFile, name: str) -> SavedModel:
    description = json.loads(archive.read("model.json"))
    if description["format"] != "vacua":
        raise ValueError("it has another format")
    version = description["version"]
    if version > VERSION:
        raise _UnsupportedFileError(
            f"{name} was saved by a newer vacua, in format {version}, and this one reads up to "
            f"format {VERSION}. Upgrade vacua."
        )
    arrays = ArrayStore(archive)
    if version == 1:
        from vacua.storage.format1 import read_format1

        return read_format1(description, arrays)
    if version == 2:
        upgrade_format2(description, arrays)
    elif version == VERSION:
        arrays.check_headers(description["arrays"])
    else:
        raise ValueError("it has an unknown version")
    description["model"].setdefault("extrapolator", None)
    description["model"].setdefault("monotonicity", None)
    return SAVED_MODEL.read(description, arrays)
