"""Starting Python so that it imports nothing from the working directory.

That is often a dataset's folder, where a file named random.py would otherwise be run.
"""

import multiprocessing
import multiprocessing.util
import subprocess
import sys
from multiprocessing.context import SpawnContext

# Python 3.10 has no -P. This program does the same for the -c or -m that follows it.
_WITHOUT_WORKING_DIRECTORY = """\
import sys
sys.path = [folder for folder in sys.path if folder]
how, what = sys.argv.pop(1), sys.argv.pop(1)
if how == "-c":
    exec(what)
else:
    import runpy
    runpy.run_module(what, run_name="__main__", alter_sys=True)
"""
_SAFE_FLAGS = ["-P"] if sys.version_info >= (3, 11) else ["-c", _WITHOUT_WORKING_DIRECTORY]


def module_command(module: str) -> list[str]:
    """Stands for `python -m module`."""
    return [sys.executable, *_SAFE_FLAGS, "-m", module]


def _helper_flags() -> list[str]:
    return [*subprocess._args_from_interpreter_flags(), *_SAFE_FLAGS]  # type: ignore[attr-defined]


def spawning() -> SpawnContext:
    """multiprocessing's "spawn", for its processes and for the tracker that it starts."""
    # It has no public way to add a flag. PYTHONSAFEPATH is unknown to Python 3.10, and would
    # also change the programs that an operator's own code runs.
    multiprocessing.util._args_from_interpreter_flags = _helper_flags  # type: ignore[attr-defined]
    return multiprocessing.get_context("spawn")
