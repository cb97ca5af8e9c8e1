"""Atomic file replacement: a write that fails leaves the existing file unchanged."""

import errno
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

_MAX_SYMLINK_DEPTH = 40
_OUT_OF_SPACE_ERRORS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_DESCRIPTOR_PATH = re.compile(r"/(?:dev|proc/(?P<pid>\d+)(?:/task/\d+)?)/fd/(?P<descriptor>\d+)")


def _match_descriptor_path(path: Path) -> re.Match[str] | None:
    """Follow symbolic links from `path` to a name of an open file descriptor, if there is one."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        path = path.parent.resolve() / path.name
        match = _DESCRIPTOR_PATH.fullmatch(str(path))
        if match or not path.is_symlink():
            return match
        path = path.parent / path.readlink()
    return None


def find_descriptor(path: Path) -> int | None:
    """Return the file descriptor of this process that `path` names, such as 1 for /dev/stdout."""
    match = _match_descriptor_path(path)
    if match is None or match["pid"] not in (None, str(os.getpid())):
        return None
    return int(match["descriptor"])


@contextmanager
def _write_to_descriptor(path: Path) -> Generator[Path]:
    """Yield a temporary path, and on success copy it to the descriptor that `path` names.

    Whoever opened the descriptor chose between truncating and appending, so its file is never
    replaced or truncated here. A duplicate shares the descriptor's offset.
    """
    with tempfile.TemporaryDirectory() as directory:
        temporary = Path(directory, path.name)
        temporary.touch()
        yield temporary
        descriptor = find_descriptor(path)
        destination = path if descriptor is None else os.dup(descriptor)
        mode = "ab" if descriptor is None else "wb"  # "wb" does not truncate an open descriptor
        with open(destination, mode) as sink, temporary.open("rb") as source:
            shutil.copyfileobj(source, sink)


def require_writable(path: Path) -> None:
    """Raise a ValueError that names the cause if `replace_atomically` could not write `path`."""
    if path.is_dir():
        raise ValueError(f"{path} is a directory: give the name of a file.")
    if path.exists() and (not path.is_file() or _match_descriptor_path(path)):
        return  # a pipe, a device or an open descriptor is written in place
    if path.is_file() and not os.access(path, os.W_OK):
        # The temporary file would take its mode, and Windows cannot remove a read-only file.
        raise ValueError(f"Cannot write {path}: it is read-only.")
    directory = path.resolve().parent
    if not directory.is_dir():
        raise ValueError(f"Cannot write {path}: the directory {directory} does not exist.")
    if not os.access(directory, os.W_OK):
        raise ValueError(f"Cannot write {path}: the directory {directory} is read-only.")


@contextmanager
def replace_atomically(path: str | os.PathLike[str], is_private: bool = False) -> Generator[Path]:
    """Yield a temporary path, and rename it over `path` if the block succeeds.

    The temporary file is in the target's directory, since a rename is atomic only within one file
    system. It ends with the target's name, since writers choose a format by suffix.

    An existing file keeps its permissions. If `is_private`, only the owner can read a new one.
    """
    target = Path(path)
    require_writable(target)
    try:
        with _write_to_target(target, 0o600 if is_private else 0o666) as temporary:
            yield temporary
    except OSError as error:
        if error.errno in _OUT_OF_SPACE_ERRORS:  # it names no file, or the temporary one
            error.filename = str(target)
        raise


@contextmanager
def _write_to_target(target: Path, new_file_mode: int) -> Generator[Path]:
    if target.exists() and not target.is_file():  # a rename would destroy a pipe or a device
        yield target
        return
    if _match_descriptor_path(target):
        with _write_to_descriptor(target) as temporary:
            yield temporary
        return
    target = target.resolve()  # write through a link, and keep the link
    temporary = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        temporary.touch(new_file_mode, exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
