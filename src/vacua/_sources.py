"""The state of the package's source files when it was first imported.

Machine code is cached under a digest of the files on disk, but is compiled from the modules in
memory. The two agree only while the files are as they were at import.
"""

import os
from collections.abc import Iterable
from pathlib import Path

SOURCE_SUFFIX = Path(__file__).suffix  # ".pyc" in a deployment that has only bytecode


def _read_file_state(path: str | Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _read_package_state() -> dict[str, tuple[int, int, int] | None]:
    paths = []
    for directory, subdirectories, names in os.walk(os.path.dirname(__file__)):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        paths += [os.path.join(directory, name) for name in names if name.endswith(SOURCE_SUFFIX)]
    return {path: _read_file_state(path) for path in paths}


_STATE_AT_IMPORT = _read_package_state()


def have_sources_changed(paths: Iterable[Path]) -> bool:
    """Return whether any of `paths` in the package was modified or removed since the import."""
    return any(
        _read_file_state(path) != _STATE_AT_IMPORT[path]
        for path in map(str, paths)
        if path in _STATE_AT_IMPORT
    )
