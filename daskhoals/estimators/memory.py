"""The memory that this process may still allocate, and a check of a fit against it."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from daskhoals.errors import InputError
from daskhoals.execution.scheduler import get_active_client

CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def check_memory(
    peak_bytes: float, description: str, fix: str, client_bytes: float | None = None
) -> None:
    """Raise ``InputError`` if a fit needs more memory than this process may still allocate.

    ``peak_bytes`` is the peak of a local fit. ``client_bytes`` replaces it on a cluster, where the
    workers hold the cells and most of the working arrays.
    """
    if client_bytes is not None and get_active_client() is not None:
        peak_bytes = client_bytes
    available_bytes = get_available_memory()
    if peak_bytes > available_bytes:
        raise InputError(
            f"{description} would take {peak_bytes / 2**30:,.2f} GiB to fit, over the limit of "
            f"{available_bytes / 2**30:,.2f} GiB of memory that this process has left. {fix}"
        )


def get_available_memory() -> int:
    """Return the bytes left under the tightest of physical memory, cgroup limits and rlimits.

    ``distributed.system.memory_limit`` is not enough: it ignores ``ulimit -v`` and nested cgroups,
    such as those of Slurm and systemd.
    """
    usage = psutil.Process().memory_info()
    remaining = [min([psutil.virtual_memory().total, *_read_cgroup_limits()]) - usage.rss]
    if sys.platform != "win32":
        import resource

        for kind, used_bytes in (
            (resource.RLIMIT_RSS, usage.rss),
            (resource.RLIMIT_AS, usage.vms),
            (resource.RLIMIT_DATA, getattr(usage, "data", usage.rss)),
        ):
            soft_limit, _ = resource.getrlimit(kind)
            if soft_limit != resource.RLIM_INFINITY:
                remaining.append(soft_limit - used_bytes)
    return max(min(remaining), 0)


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the hard memory limits of this process's cgroup and its ancestors, version 1 or 2."""
    memberships = CGROUP_MEMBERSHIP.read_text().splitlines() if CGROUP_MEMBERSHIP.exists() else []
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:
            root, file_name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):
            root, file_name = CGROUP_ROOT / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # The file is absent, or it holds "max".
                yield int((root / directory / file_name).read_text())
