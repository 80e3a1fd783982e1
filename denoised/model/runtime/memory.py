"""How much more memory this process can take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# For cgroup versions 2 and 1: the mount, the files of the limit and the use, and the prefix in memory.stat.
_CGROUP_2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_CGROUP_1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def free_memory(device: torch.device, root: Path = Path("/")) -> int:
    """In bytes. `root` is where /proc and /sys are."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return max(min([psutil.virtual_memory().available, *_room_in_cgroups(root)]), 0)


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """A container's limit does not show in the host's figures. It may be on this process's group or any above."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, prefix = _CGROUP_1 if controllers else _CGROUP_2
        own = Path(path.lstrip("/"))
        for group in (root / mount / place for place in (own, *own.parents)):
            with suppress(OSError, ValueError):  # The group is not mounted here, or its limit is "max".
                limit, used = (int((group / name).read_text()) for name in (limit_file, use_file))
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                # Cached files, the decoded data among them, count as used but are given up on demand.
                cached = sum(int(counts.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield limit - used + cached
