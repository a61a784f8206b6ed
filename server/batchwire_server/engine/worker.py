"""A worker process: `python -m batchwire_server.engine.worker PIPE OBJECTS STORE`."""

import contextlib
import mmap
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from batchwire_server.core.process import die_with_parent, tune_process


def main() -> None:
    die_with_parent()
    # If memory runs out, the kernel should take a worker, which is replaced, and not the server.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    tune_process()
    from batchwire_server.engine.executor import Executor
    from batchwire_server.engine.memory.shared_objects import SharedObjects
    from batchwire_server.engine.messages import Task
    from batchwire_server.storage import readahead

    pipe, objects, store = map(int, sys.argv[1:])
    with Connection(pipe) as server, contextlib.suppress(EOFError, ConnectionError):
        peeked: list[Task] = []

        def upcoming() -> list[Task]:
            if not peeked and server.poll():
                peeked.append(server.recv())
            return peeked

        readahead.active = readahead.ReadAhead()
        executor = Executor(
            SharedObjects(objects), memoryview(mmap.mmap(store, 0)), server.send, upcoming
        )
        server.send(None)  # ready
        while True:
            server.send(executor.run(peeked.pop() if peeked else server.recv()))


if __name__ == "__main__":
    main()
