"""The cores and the memory that this process may use, in a container or a cluster's job too."""

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROC = Path("/proc/self")


def usable_cores() -> int:
    """The cores that affinity and the quotas of its control groups leave to this process."""
    return max(1, math.ceil(min(_allowed_cores(), _cpu_quota())))


def memory_bytes() -> float:
    """The machine's memory, or the lowest limit of this process's control groups if that is less."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    ]
    for group in _control_groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
    return min(limits)


def running_world() -> tuple[int, int] | None:
    """This process's rank and the world size, if `torch.distributed` is running."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return None
    return distributed.get_rank(), distributed.get_world_size()


def cores_for_this_rank(world_size: int | None) -> int:
    """This rank's share of the machine's cores. `world_size` is that of `torch.distributed`, if it is running."""
    if (tasks := _slurm_tasks_here()) > 1:
        # srun may have bound each task to its own cores already, and those must not be divided again.
        shared = min(_whole_number("SLURM_CPUS_ON_NODE") or _allowed_cores(), _cpu_quota())
        return max(1, min(_allowed_cores(), math.ceil(shared) // tasks))
    ranks = _local_ranks(world_size or _whole_number("WORLD_SIZE") or 1)
    share = _allowed_cores() // max(1, ranks - _ranks_bound_elsewhere())
    if math.isfinite(quota := _cpu_quota()):  # all the ranks draw on it, wherever they run
        share = min(share, math.ceil(quota) // ranks)
    return max(1, share)


def _ranks_bound_elsewhere() -> int:
    """How many of torchrun's other ranks have none of this one's cores, as after `--numa-binding`.

    Only CPU affinities show it: torchrun sets no variable, and may bind any number of ranks to one node or socket.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or not hasattr(os, "sched_getaffinity"):
        return 0
    own, count, processes = set(os.sched_getaffinity(0)), 0, _PROC.parent
    with suppress(OSError):  # a rank that can't be seen counts as sharing
        # torchrun starts each rank as the leader of a session, which the rank's workers inherit.
        status = (processes / str(os.getsid(0)) / "stat").read_bytes()
        launcher = status.rpartition(b")")[2].split()[1].decode()
        for children in (processes / launcher).glob("task/*/children"):
            for rank in _numbers(children):
                count += own.isdisjoint(os.sched_getaffinity(rank))
    return count


def _local_ranks(world_size: int) -> int:
    """The ranks on this machine. torchrun states their number; under Lightning and `mp.spawn` it is inferred."""
    if stated := _whole_number("LOCAL_WORLD_SIZE"):
        return stated
    if world_size == 1:
        return 1
    if nodes := _whole_number("SLURM_STEP_NUM_NODES"):
        return -(-world_size // nodes)
    master = os.environ.get("MASTER_ADDR", "")
    if master in ("localhost", "::1") or master.startswith("127."):
        return world_size
    gpus = sys.modules["torch"].cuda.device_count() if "torch" in sys.modules else 0
    if gpus > 1:  # assume one rank for each GPU
        return min(world_size, gpus)
    return (_whole_number("LOCAL_RANK") or 0) + 1 if master else world_size


def _slurm_tasks_here() -> int:
    """`2(x3),1` means two tasks on each of three nodes, and one on a fourth."""
    node = _whole_number("SLURM_NODEID") or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return 1


def _whole_number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_quota() -> float:
    quotas = [math.inf]
    for group in _control_groups("cpu"):
        in_v1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        if len(numbers := _numbers(group / "cpu.max") or in_v1) == 2:
            quotas.append(numbers[0] / numbers[1])
    return min(quotas)


def _numbers(path: Path) -> list[int]:
    """The numbers in a kernel's file, without `max` and `-1`, which in a control group's mean no limit."""
    with suppress(OSError):
        return [int(word) for word in path.read_bytes().split() if word.isdigit()]
    return []


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of all above it, in v1 and v2. SLURM limits the job, not the task."""
    try:
        memberships, mounts = (os.fsdecode((_PROC / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    for controllers, group in re.findall(r"(?m)^\d+:([^:]*):(.*)", memberships):
        for root, place, kind, options in re.findall(
            r"(?m)^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)", mounts
        ):
            is_v1 = controller in controllers.split(",") and controller in options.split(",")
            if is_v1 if kind == "cgroup" else not controllers:
                # A container sees its own group as the top of the mount.
                path = PurePosixPath(group)
                below = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
                yield from (Path(place, folder) for folder in (below, *below.parents))
