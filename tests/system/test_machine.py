"""Cores, memory and locks, as containers and clusters set them."""

import errno
import math
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import REPO, assert_rows, convert, numbered_parquet, python

import fastimg
from fastimg.format.publish import Build
from fastimg.system import locks, machine

GIB = 1 << 30
V2 = "30 25 0:26 {root} {top} rw - cgroup2 cgroup2 rw"
V1 = """31 25 0:27 {root} {top}/cpu rw shared:9 - cgroup cgroup rw,cpu,cpuacct
32 25 0:28 {root} {top}/mem rw - cgroup cgroup rw,memory"""
GROUPS = {
    "SLURM, v2": (
        "0::/slurm/job_7/step_0/task_0",
        V2,
        "/",
        {
            "slurm/job_7/memory.max": GIB,
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_7/cpu.max": "250000 100000",
        },
    ),
    "SLURM, v1": (
        "4:memory:/slurm/job_7/task_0\n3:cpu,cpuacct:/slurm/job_7\n0::/",
        V1,
        "/",
        {
            "mem/slurm/job_7/memory.limit_in_bytes": GIB,
            "mem/slurm/job_7/task_0/memory.limit_in_bytes": 2**63 - 4096,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/slurm/job_7/cpu.cfs_quota_us": 300000,
            "cpu/slurm/job_7/cpu.cfs_period_us": 100000,
        },
    ),
    "Kubernetes, v2": ("0::/", V2, "/", {"memory.max": GIB, "cpu.max": "300000 100000"}),
    "Kubernetes, v1": (
        "4:memory:/kubepods/pod1\n3:cpu,cpuacct:/kubepods/pod1",
        V1,
        "/kubepods/pod1",
        {"mem/memory.limit_in_bytes": GIB, "cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000},
    ),
}


@pytest.fixture
def cores(monkeypatch, tmp_path):
    """A machine of 64, with no limits and no launcher."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    launchers = "SLURM_", "LOCAL_", "WORLD_", "MASTER_", "TORCHELASTIC_"
    for name in [name for name in os.environ if name.startswith(launchers)]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("system", GROUPS)
def test_the_limits_of_the_own_control_group(cores, tmp_path, system):
    memberships, mounts, root, limits = GROUPS[system]
    (tmp_path / "cgroup").write_text(memberships)
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, top=tmp_path / "sys"))
    assert machine.usable_cores() == 64 and machine.memory_bytes() > GIB
    for name, limit in limits.items():
        (tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sys" / name).write_text(f"{limit}\n")
    assert (machine.usable_cores(), machine.memory_bytes()) == (3, GIB)


@pytest.mark.parametrize(
    ("environment", "world_size", "allowed", "expected"),
    [
        ("", None, 64, 64),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=16", 16, 64, 16),  # torchrun
        ("WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=127.0.0.1", None, 64, 8),  # Lightning
        ("MASTER_ADDR=localhost", 4, 64, 16),  # mp.spawn
        ("", 4, 64, 16),  # mp.spawn with init_method=
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=2 SLURM_CPUS_ON_NODE=64", 10, 64, 32),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_NODEID=1 SLURM_CPUS_ON_NODE=64", 8, 16, 16),  # bound already
        (
            "SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_STEP_NUM_NODES=2 MASTER_ADDR=node1",
            8,
            64,
            16,
        ),  # and mp.spawn
    ],
)
def test_ranks_share_the_cores(cores, monkeypatch, environment, world_size, allowed, expected):
    for setting in environment.split():
        monkeypatch.setenv(*setting.split("="))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
    assert machine.cores_for_this_rank(world_size) == expected


def blocks(size, *numbers):
    return [range(size * number, size * (number + 1)) for number in numbers]


@pytest.mark.parametrize(
    ("affinities", "quota", "expected"),
    [
        pytest.param(blocks(64, 0, 0, 0, 0), math.inf, [16] * 4, id="unbound"),
        pytest.param(blocks(16, 1, 1, 1, 1), math.inf, [4] * 4, id="a cpuset or taskset around all"),
        pytest.param(blocks(16, 0, 1, 2, 3), math.inf, [16] * 4, id="exclusive"),
        pytest.param(blocks(32, 0, 0, 1, 1), math.inf, [16] * 4, id="node or socket"),
        pytest.param(blocks(32, 0, 0, 0, 0), math.inf, [8] * 4, id="all on one node"),
        pytest.param(blocks(32, 0, 0, 0, 1), math.inf, [10, 10, 10, 32], id="uneven nodes"),
        pytest.param(blocks(8, 0, 1, 0, 4), math.inf, [4, 8, 4, 8], id="core-complex"),
        pytest.param(blocks(16, 0, 1, 2, 3), 11.5, [3] * 4, id="exclusive under a quota"),
        pytest.param(blocks(32, 0, 1), math.inf, [10, 10], id="two have yet to start"),
    ],
)
def test_only_ranks_on_the_same_cores_divide_them(cores, monkeypatch, tmp_path, affinities, quota, expected):
    """torchrun is process 10, with a helper, 11, and its ranks from 20. Process 9 is another job."""
    ranks = dict(enumerate(affinities, 20))
    running = {9: range(64, 72), 11: range(64), **ranks}
    files = {f"{rank}/stat": f"{rank} (a) b) S 10 {rank} {rank}" for rank in ranks}
    files |= {"10/task/10/children": " ".join(map(str, [11, *ranks])), "1/task/1/children": "9 10"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(machine, "_PROC", tmp_path / "self")
    monkeypatch.setattr(machine, "_cpu_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", running.__getitem__, raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    shares = []
    for rank, running[0] in ranks.items():
        monkeypatch.setattr(os, "getsid", {0: rank}.get, raising=False)
        shares.append(machine.cores_for_this_rank(4))
    assert shares == expected


def test_a_rank_under_torchrun_and_its_workers_see_where_the_other_is_bound(tmp_path):
    """`--numa-binding` needs accelerators, so each rank binds itself."""
    if len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2:
        pytest.skip("needs affinities and two cores")
    (script := tmp_path / "rank.py").write_text("""
import multiprocessing, os, pathlib, time
from fastimg.system.machine import _ranks_bound_elsewhere
rank = int(os.environ["LOCAL_RANK"])

def meet(stage):
    (here := pathlib.Path(__file__)).with_name(f"{stage}{rank}").touch()
    while not here.with_name(f"{stage}{1 - rank}").exists():
        time.sleep(0.01)

assert _ranks_bound_elsewhere() == 0
meet("unbound")
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
meet("bound")
with multiprocessing.get_context("fork").Pool(1) as worker:
    assert _ranks_bound_elsewhere() == worker.apply(_ranks_bound_elsewhere) == 1
meet("done")
""")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    done = subprocess.run(
        [*command, "--local-addr=127.0.0.1", script],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": str(REPO)},
        timeout=200,
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_flock(monkeypatch, request):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "_has_flock", {})
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)


def test_convert_load_and_map_work_without_flock(no_flock, tmp_path, capfd):
    source = numbered_parquet(tmp_path / "a.parquet")
    convert(source, tmp_path / "s")
    assert sorted(os.listdir(tmp_path)) == ["a.parquet", "s"]
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(fastimg.load, [source] * 3))
    assert capfd.readouterr().err.count("fastimg: converting") == 1
    assert_rows(stores[0], range(20))
    assert stores[0].map(lambda row: {"twice": 2 * row["label"]}, progress=False)[2]["twice"] == 4


def test_without_flock_a_live_writer_is_respected_and_a_dead_one_is_not(no_flock, tmp_path):
    source, held, done = numbered_parquet(tmp_path / "a.parquet"), threading.Event(), threading.Event()

    def hold():
        with Build(str(tmp_path / "s")).locked(wait=True):
            held.set()
            done.wait(60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(hold)
        held.wait(60)
        with pytest.raises(fastimg.StoreError, match="another process is writing"):
            convert(source, tmp_path / "s")
        done.set()
    python(f"""
import os
from fastimg.system import locks
from fastimg.format.publish import Build
locks.has_flock, locks.LEASE_SECONDS = lambda _: False, 0.6
with Build({str(tmp_path / "s")!r}).locked(wait=True):
    os._exit(0)
""")
    assert (tmp_path / ".s.building.lease").exists()
    assert convert(source, tmp_path / "s").rows == 20
