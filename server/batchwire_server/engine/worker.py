"""A worker process: `python -m batchwire_server.engine.worker PIPE SHELF STORE`."""

import contextlib
import mmap
import sys
from multiprocessing.connection import Connection

from batchwire_server.process import die_with_parent, tune_process


def main() -> None:
    die_with_parent()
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
