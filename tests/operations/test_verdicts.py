"""Each verdict, by causing it."""

import socket
import threading
import time
from contextlib import suppress
from itertools import islice

import batchwire
from batchwire import transforms as T


def verdict(loader, step_seconds=0):
    assert loader.stats().verdict == "unknown"
    with loader:
        for _ in islice(loader.forever(), 15):
            time.sleep(step_seconds)
    stats = loader.stats()
    assert (stats.batches, stats.verdict in str(stats)) == (15, True)
    return stats


def test_a_slow_trainer(server):
    assert verdict(server.loader("pets"), 0.1).verdict == "trainer"


def test_slow_storage(sabotaged, data):
    server = sabotaged(data / "pets")
    (server.orders / "pets.50").touch()
    stats = verdict(server.loader("pets"))
    assert stats.verdict == "storage"
    assert stats.stage_seconds["read"] > stats.wait_seconds / 2
    read = next(stage for stage in server.stats().stages if stage.name == "read")
    assert read.cpu_seconds < read.wall_seconds / 2


def test_a_heavy_pipeline(server):
    stats = verdict(server.loader("pets", transforms=[T.Resize(900, "bicubic"), T.CenterCrop(4)]))
    assert stats.verdict == "server CPU"
    assert set(stats.stage_seconds) == {"queue", "batch", "read", "decode", "Resize", "CenterCrop"}


def test_a_slow_network(server):
    def pump(source, target):
        with source, suppress(OSError):
            while data := source.recv(65536):
                time.sleep(len(data) / 5e6)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def relay(listener):
        for _ in range(2):  # one connection to describe the dataset, and one to stream
            near = listener.accept()[0]
            far = socket.create_connection(("127.0.0.1", int(server.url.split(":")[1])))
            for ends in ((near, far), (far, near)):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        url = f"127.0.0.1:{listener.getsockname()[1]}"
        loader = batchwire.Loader(url, "pets", batch_size=8, transforms=[T.CenterCrop(150)])
        assert verdict(loader).verdict == "network"
