"""Executes the notebooks in place, or those named: `make notebooks`."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from ipykernel.kernelspec import write_kernel_spec
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def execute(path: Path) -> nbformat.NotebookNode:
    """Runs a notebook offline with this Python, and leaves nothing of this machine's folders in the result."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as name:
        folder = os.path.realpath(name)
        write_kernel_spec(Path(folder, "kernels", "python3"))
        manager = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[os.path.join(folder, "kernels")]),
            transport="ipc",
            ip=os.path.join(folder, "kernel"),
        )
        environment = os.environ | {
            "FASTIMG_CACHE": os.path.join(folder, "cache"),
            "HF_HOME": os.path.join(folder, "hf"),
            "HF_HUB_OFFLINE": "1",
            "IPYTHONDIR": os.path.join(folder, "ipython"),
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
            "PYTHONWARNINGS": "ignore:IProgress not found",
            "TMPDIR": folder,
        }
        client = NotebookClient(notebook, manager, timeout=600, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
    return nbformat.reads(re.sub(rf"{re.escape(folder)}/(tmp\w+/)?", "", nbformat.writes(notebook)), 4)


if __name__ == "__main__":
    os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).resolve().parents[1] / "build" / "numba"))
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(execute(path), path)
        print(path.name)
