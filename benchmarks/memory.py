"""Runs code in a fresh process, and watches the memory that is its own."""

import subprocess
import sys
import time

import psutil


def own_bytes(process=None):
    """Resident memory without mapped files, which the system can drop at any time."""
    memory = (process or psutil.Process()).memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def run_watched(code):
    """What `code` printed, and its peak memory in MiB."""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        process, peak = psutil.Process(child.pid), 0
        while child.poll() is None:
            peak = max(peak, own_bytes(process))
            time.sleep(0.02)
        if child.returncode:
            sys.exit(f"the measured process failed with status {child.returncode}")
        return child.stdout.read(), peak / 2**20


def convert_watched(source, destination, **options):
    """Seconds that the conversion took, and its peak memory in MiB."""
    call = f"fastimg.convert({str(source)!r}, {str(destination)!r}, progress=False, overwrite=True, **{options!r})"
    printed, peak = run_watched(f"import fastimg; print({call}.seconds)")
    return float(printed), peak
