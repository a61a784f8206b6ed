"""A worker process: `python -m batchwire_server.engine.worker PIPE SHELF STORE`."""

import contextlib
import ctypes
import mmap
import signal
import sys
from multiprocessing.connection import Connection

from batchwire_server.process import tune_process

_PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":  # even a worker stuck in a sample must not outlive the server
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    tune_process()
    from batchwire_server.engine.executor import Executor
    from batchwire_server.engine.shelf import Shelf

    pipe, shelf, store = map(int, sys.argv[1:])
    executor = Executor(Shelf(shelf), memoryview(mmap.mmap(store, 0)))
    with Connection(pipe) as server, contextlib.suppress(EOFError, ConnectionError):
        server.send(None)  # ready
        while True:
            server.send(executor.run(server.recv()))


if __name__ == "__main__":
    main()
