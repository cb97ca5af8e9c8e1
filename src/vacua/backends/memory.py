"""The memory that is available, within the limits of a container or a batch job."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class _CgroupFormat(NamedTuple):
    """The file names in one version of Linux's control groups."""

    limit_file: str
    usage_file: str
    statistics_prefix: str  # of the counters in memory.stat that include subgroups


_CGROUP_V1 = _CgroupFormat("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_CGROUP_V2 = _CgroupFormat("memory.max", "memory.current", "")


def _read_available_bytes(directory: Path, cgroup_format: _CgroupFormat) -> int:
    """Return the bytes left under the limit of the control group in `directory`.

    The page cache, memory maps included, counts as available: the kernel evicts it on demand.
    """
    limit = int((directory / cgroup_format.limit_file).read_text())
    usage = int((directory / cgroup_format.usage_file).read_text())
    lines = (directory / "memory.stat").read_text().splitlines()
    statistics = dict(line.split() for line in lines)
    page_cache = sum(
        int(statistics.get(cgroup_format.statistics_prefix + name, 0))
        for name in ("active_file", "inactive_file")
    )
    return limit - usage + page_cache


def _iterate_cgroup_available_bytes() -> Iterator[int]:
    """Yield the bytes left in this process's control group, and in each of its ancestors."""
    with suppress(OSError):  # not Linux
        for line in _CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            cgroup_format = _CGROUP_V1 if controllers else _CGROUP_V2
            process_group = Path(name.lstrip("/"))
            for group in (process_group, *process_group.parents):
                # A container sees only some of these directories, and a limit of "max" is none.
                with suppress(OSError, ValueError):
                    yield _read_available_bytes(_CGROUP_ROOT / controllers / group, cgroup_format)


def _get_machine_available_bytes() -> int:
    """Return the bytes that are available on the machine, whatever this process's limits."""
    memory = psutil.virtual_memory()
    if sys.platform == "darwin":
        # macOS compresses active pages on demand, and its kernel counts them as available too.
        return memory.available + memory.active
    return memory.available


def get_free_memory() -> int:
    """Return the bytes that this process can allocate now."""
    limits = [_get_machine_available_bytes(), *_iterate_cgroup_available_bytes()]
    return max(min(limits), 0)
