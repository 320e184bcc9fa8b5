"""Python imports this at its start, because `fastimg run` has put its folder first in PYTHONPATH."""

import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]

with suppress(ImportError):  # a script may start another Python, which lacks fastimg
    import_module("fastimg.launch").join_run()

# The module that this one hides, such as Debian's, still has to run.
_this = sys.modules.pop(__name__)
sys.modules[__name__] = import_module(__name__) if find_spec(__name__) else _this
