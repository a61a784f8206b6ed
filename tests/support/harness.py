"""Starts real servers, generates data and compares batches for the tests."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from PIL import Image

import batchwire
from batchwire import transforms as T
from batchwire.v1 import batchwire_pb2 as pb
from batchwire.v1.batchwire_pb2_grpc import BatchwireStub

REPOSITORY = Path(__file__).resolve().parents[2]
# Lets the client's tests run in an environment that has no server.
SERVER_PYTHON = os.environ.get("BATCHWIRE_TEST_SERVER_PYTHON", sys.executable)
SERVER = [SERVER_PYTHON, "-m", "batchwire_server"]
# Set this to run any test on servers that have this many serving processes.
SERVING_PROCESSES = os.environ.get("BATCHWIRE_TEST_SERVING_PROCESSES")
AUGMENT = [T.RandomResizedCrop(8), T.RandomHorizontalFlip()]


def _lacking(message):
    """Skip a test that lacks a requirement. In CI, which must have everything, fail instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


def sample_data(name):
    """Return the path of a public sample dataset. If it is absent, skip the test, or fail in CI."""
    root = Path(os.environ.get("BATCHWIRE_SAMPLES", REPOSITORY.parent / "shared/samples"))
    if not (root / name).exists():
        _lacking(f"the public sample data {name!r} is absent; set BATCHWIRE_SAMPLES")
    return root / name


def wait_until(condition, seconds=15):
    """Poll `condition` until it returns a true value, and return that value. Fail on timeout."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


class Server:
    """Runs `batchwire-server serve` in a subprocess, and collects its log.

    It waits until all named datasets are served, or with wait="for any" until the first one is.
    """

    def __init__(self, *arguments, workers=1, listen="127.0.0.1:0", wait=True, prefix=(), **popen):
        options = ["--listen", listen] + (["--workers", workers] if workers is not None else [])
        if SERVING_PROCESSES and not listen.startswith("unix:"):
            arguments = ("--serving-processes", SERVING_PROCESSES, *arguments)
        self.process = subprocess.Popen(
            [*prefix, *SERVER, "serve", *map(str, [*arguments, *options])],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **popen,
        )
        self._lines = []
        self._reader = threading.Thread(target=self._lines.extend, args=[self.process.stdout])
        self._reader.start()
        if wait:
            try:
                self.url = self.wait_for(r"ready on (\S+) ")[1]
                if wait != "for any" and "--root" not in arguments:
                    for name in re.findall(r"(\S+) is still being indexed", self.log):
                        self.wait_for(rf"serving {re.escape(name)} as |{re.escape(name)} is not")
            except BaseException:
                self.stop()
                raise

    @property
    def log(self):
        """Everything that the server has printed so far."""
        return "".join(self._lines)

    def wait_for(self, pattern, seconds=60):
        """Wait until the log matches a regular expression, and return the match."""
        wait_until(lambda: re.search(pattern, self.log) or not self._reader.is_alive(), seconds)
        found = re.search(pattern, self.log)
        assert found, f"the server ended without logging {pattern!r}:\n{self.log}"
        return found

    def loader(self, dataset, split=None, **arguments):
        """Return a Loader for this server, with a default batch size of 8."""
        return batchwire.Loader(self.url, dataset, split, **{"batch_size": 8, **arguments})

    def channel(self):
        """Open a plain gRPC channel to the server."""
        return grpc.insecure_channel(self.url, [("grpc.enable_http_proxy", 0)])

    def stats(self):
        """Return the server's response to GetStats."""
        with self.channel() as channel:
            return BatchwireStub(channel).GetStats(pb.GetStatsRequest(), timeout=10)

    @property
    def page(self):
        """The URL of the status page."""
        return self.wait_for(r"status page on (\S+)")[1]

    def reload(self):
        """Send SIGHUP, and wait until the server has reloaded."""
        count = self.log.count("reloaded")
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.log.count("reloaded") > count)

    def workers(self):
        """Return the server's worker processes."""
        return self._children("batchwire_server.engine.worker")

    def serving_processes(self):
        """Return the server's serving processes."""
        return self._children("batchwire_server.service.serving_processes")

    def block_helpers(self):
        """Return the processes that load blocks for the server."""
        return self._children("--multiprocessing-fork")

    def _children(self, module):
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] if module in child.cmdline() else []
        return found

    def stop(self):
        """Terminate the server, and return its exit status."""
        self.process.terminate()
        try:
            return self.process.wait(15)
        finally:
            self.process.kill()
            self._reader.join(15)
            self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


def refusal(*arguments, **popen):
    """Check that the server refuses to start, without a traceback, and return its message."""
    command = [*SERVER, "serve", "--listen", "127.0.0.1:0", "--workers", "0", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30, **popen)
    assert result.returncode != 0
    assert "ready on" not in result.stdout
    assert "Traceback" not in result.stderr
    return result.stderr


def server_command(*arguments):
    """Run `batchwire-server` with these arguments, and return its output."""
    return subprocess.check_output([*SERVER, *map(str, arguments)], text=True).strip()


def secret_of(url):
    """Return the token that a URL contains."""
    return url.partition("//")[2].partition("@")[0]


def tool(name):
    """Find a program that scripts/install_test_tools.sh installs. Else skip, or fail in CI."""
    found = shutil.which(name, path=f"{REPOSITORY}/.envs/tools/bin:{os.environ['PATH']}")
    if not found:
        _lacking(f"{name} is not installed")
    return found


def as_user(user):
    """Return a command prefix that runs a program as `user`.

    The program may read any file, because Python may be installed in root's home folder. It gets no
    extra right to write.
    """
    if os.getuid() != 0:
        pytest.skip("acting as another user needs root")
    reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    return [tool("setpriv"), f"--reuid={user}", f"--regid={user}", "--clear-groups", *reading]


def free_port():
    """Return a loopback port that is free at the moment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fetch(url, **headers):
    """GET a URL without a proxy or certificate checks, and return the status and the body."""
    trusting = urllib.request.HTTPSHandler(context=ssl._create_unverified_context())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
    try:
        response = opener.open(urllib.request.Request(url, headers=headers), timeout=20)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read()


def run_python(code, *arguments, prefix=(), **options):
    """Run code in a new Python process, check that it succeeds, and return its output."""
    result = subprocess.run(
        [*prefix, sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=60,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def noise(height, width, seed=0, channels=3):
    """Return an image of seeded random uint8 pixels."""
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def save(pixels, path, **options):
    """Save pixels as an image file, creating its folder if needed, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_images(root, counts, size=(12, 16), seed=0):
    """Write `counts[name]` different PNGs into each subfolder `name` of `root`."""
    for name, count in counts.items():
        for number in range(count):
            seed += 1
            save(noise(*size, seed), root / name / f"{number:04}.png")
    return root


def difference(ours, expected):
    """Return the absolute difference of two integer arrays, which must have the same shape."""
    assert ours.shape == expected.shape
    return np.abs(ours.astype(int) - expected)


def digest(batch):
    """Return a hash of a batch's field names, shapes, dtypes and bytes."""
    hashed = hashlib.sha256()
    for name, value in batch.items():
        for part in value if isinstance(value, list) else [value]:
            part = np.asarray(part)
            hashed.update(repr((name, part.shape, part.dtype.str)).encode() + part.tobytes())
    return hashed.hexdigest()


def digests(batches):
    """Return the digest of each batch."""
    return [digest(batch) for batch in batches]


def joined(batches, field="index"):
    """Concatenate one field of all the batches into a list."""
    return np.concatenate([batch[field] for batch in batches]).tolist()


class StalledTrainer:
    """Requests batches on a raw gRPC stream, but reads nothing until `read_all` is called."""

    _seeds = itertools.count(1)

    def __init__(self, server, dataset, side, batches=8):
        step = pb.Transform(name="CenterCrop", arguments_json=f'{{"size": {side}}}')
        job = pb.Job(selection=pb.Selection(dataset=dataset), transforms=[step], fields=["image"])
        job.seed = next(self._seeds)  # identical jobs would share their batches
        requests = [pb.StreamBatchesRequest(job=job)]
        for start in range(0, 8 * batches, 8):
            requests.append(pb.StreamBatchesRequest(batch=pb.BatchRequest(start=start, count=8)))
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
        self.channel = grpc.insecure_channel(server.url, [("grpc.enable_http_proxy", 0), *options])
        self._call = BatchwireStub(self.channel).StreamBatches(iter(requests))

    def read_all(self):
        """Read the stream to its end, and return the bytes of each batch."""
        batches = {}
        for response in self._call:
            if response.HasField("header"):
                pieces = batches[response.header.start] = []
            if response.data:
                pieces.append(response.data)
        return [b"".join(pieces) for pieces in batches.values()]


def mount_namespace():
    """Return a command prefix that runs a shell script in a new mount namespace, or skip."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    return private
