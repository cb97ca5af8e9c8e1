"""The disk cache of machine code.

A cache file holds a SHA-256 digest and then an object file. The digest covers the object file and
every source file that it was compiled from, so a truncated or stale file is never loaded. It is no
signature, so a file that another user could have written is not loaded either.
"""

import functools
import hashlib
import logging
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from vacua._sources import SOURCE_SUFFIX, have_sources_changed

_DIGEST_BYTES = 32
_CPU_DIRECTORY = Path(__file__).parent
_PACKAGE_CACHE = _CPU_DIRECTORY / "__pycache__"
# The compiler, and the modules that define the layouts and constants that loops read.
_SHARED_SOURCES = sorted(
    path
    for pattern in ("*", "cpu/**/*")
    for path in _CPU_DIRECTORY.parent.glob(pattern + SOURCE_SUFFIX)
    if path.parent.name != "__pycache__"
)


@functools.cache
def _warn_cache_is_unusable() -> None:
    """Log the warning once in a process."""
    logging.getLogger("vacua").warning(
        "vacua: no cache directory for compiled code is usable, so every run takes a few seconds "
        "longer. Set NUMBA_CACHE_DIR to a directory that you, and no other user, can write to."
    )


@functools.cache
def _hash_sources(source_path: Path) -> bytes:
    """Return the digest of the sources of a loop that is defined in `source_path`."""
    contents = [path.read_bytes() for path in [source_path, *_SHARED_SOURCES]]
    return hashlib.sha256(b"".join(contents)).digest()


def _get_source_digest(source_path: Path) -> bytes | None:
    """Return `_hash_sources(source_path)`, or None if the sources are unreadable or have changed.

    After an upgrade, the digest would describe other code than this process has imported. The
    second check covers an upgrade while the files are being read.
    """
    source_paths = [source_path, *_SHARED_SOURCES]
    if have_sources_changed(source_paths):
        return None
    try:
        digest = _hash_sources(source_path)
    except OSError:  # as in a frozen application, whose modules are in an archive
        return None
    return None if have_sources_changed(source_paths) else digest


def _get_cache_directories() -> list[Path]:
    """Return the cache directories, in order of preference."""
    configured_directory = os.environ.get("NUMBA_CACHE_DIR")
    if configured_directory:
        return [Path(configured_directory)]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [_PACKAGE_CACHE, Path(user_cache, "vacua")]


def _require_trusted(status: os.stat_result, directory: Path) -> None:
    """Raise PermissionError if another user can write to what `status` describes in `directory`.

    Root is trusted. So is the package's own cache, from which Python runs bytecode anyway. On
    Windows, `status` says nothing about permissions.
    """
    if directory == _PACKAGE_CACHE or os.name != "posix":
        return
    if status.st_uid not in (0, os.geteuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"Another user can write to the cache in {directory}.")


def _read_cache_file(path: Path) -> bytes:
    _require_trusted(path.parent.stat(), path.parent)
    with path.open("rb") as file:
        _require_trusted(os.fstat(file.fileno()), path.parent)
        return file.read()


def _write_cache_file(path: Path, contents: bytes) -> None:
    path.parent.mkdir(0o755, parents=True, exist_ok=True)
    _require_trusted(path.parent.stat(), path.parent)
    path.unlink(missing_ok=True)  # an existing file would keep its owner and mode
    path.touch(0o644)
    path.write_bytes(contents)


def load_or_compile(
    name: str, key: str, source_path: Path, compiler_version: str, compile_code: Callable[[], bytes]
) -> bytes:
    """Return an object file from the cache, or compile it and store it there.

    Args:
        name: The function's name, which starts the file name.
        key: Identifies the specialization. Files with different keys are kept side by side.
        source_path: The file that defines the function.
        compiler_version: A file from another version is replaced, like one from other sources.
        compile_code: Returns the object file.
    """
    source_digest = _get_source_digest(source_path)
    if source_digest is None:
        return compile_code()

    def compute_digest(object_code: bytes) -> bytes:
        return hashlib.sha256(source_digest + compiler_version.encode() + object_code).digest()

    key_digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    paths = [
        directory / f"{name}-{key_digest}.vacua-loop" for directory in _get_cache_directories()
    ]
    for path in paths:
        with suppress(OSError):
            contents = _read_cache_file(path)
            object_code = contents[_DIGEST_BYTES:]
            if contents[:_DIGEST_BYTES] == compute_digest(object_code):
                return object_code

    object_code = compile_code()
    for path in paths:
        with suppress(OSError):
            _write_cache_file(path, compute_digest(object_code) + object_code)
            return object_code
    _warn_cache_is_unusable()
    return object_code
