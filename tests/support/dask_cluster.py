"""A real Dask scheduler and single-threaded workers, as processes on loopback, with no dashboard."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from types import SimpleNamespace

_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def cluster(workers, **environment):
    """Gives its `address`, a `client`, the `workers`' processes, and `add_worker()`."""
    from distributed import Client

    def start(program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", "--scheduler-file", file]
        options = {"env": {**os.environ, **environment}, "cwd": folder, "stderr": subprocess.DEVNULL}
        processes.append(subprocess.Popen([*command, *_LOOPBACK, *arguments], **options))
        return processes[-1]

    def add_worker():
        own.workers.append(start("worker", "--nthreads", "1", "--no-nanny", "--memory-limit", "0"))

    processes, own = [], SimpleNamespace(workers=[], add_worker=add_worker)
    with tempfile.TemporaryDirectory() as folder:
        file = os.path.join(folder, "scheduler.json")
        try:
            scheduler = start("scheduler", "--port", "0")
            for _ in range(workers):
                add_worker()
            while not (os.path.exists(file) and os.path.getsize(file)):
                if scheduler.poll() is not None:
                    raise RuntimeError("the scheduler did not start")
                time.sleep(0.1)
            with open(file) as text:
                own.address, own.file = json.load(text)["address"], file
            with Client(own.address, set_as_default=False) as own.client:
                own.client.wait_for_workers(workers, timeout=120)
                yield own
        finally:
            for process in processes:
                process.kill()
                process.wait()
