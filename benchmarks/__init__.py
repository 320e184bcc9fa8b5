"""Run from the checkout: `python -m benchmarks`, or one section as `python -m benchmarks.NAME`."""

import sys
from pathlib import Path

SUPPORT = Path(__file__).resolve().parents[1] / "tests/support"
sys.path.append(str(SUPPORT))  # for the servers, data and cases that the tests also use
