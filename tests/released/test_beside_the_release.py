"""Batchwire 0.1.0 itself, from the history, beside this version."""

import json
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import batchwire
import every_format
import harness
from harness import REPOSITORY, Server, digests

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

RELEASE = "8861e63"
READER = """
import json, sys
from itertools import islice
import batchwire, every_format, harness

found = {}
for name, pipelines in every_format.PIPELINES.items():
    for number, steps in enumerate(pipelines):
        loader = batchwire.Loader(sys.argv[1], name, "train", batch_size=5, transforms=steps)
        batches = loader.forever()
        first = harness.digests(islice(batches, 2))
        found[f"{name} {number}"] = first, loader.state_dict(), harness.digests(islice(batches, 3))
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def released_python(tmp_path_factory):
    """With the same versions of the libraries, since pixels depend on those."""
    root, uv = tmp_path_factory.mktemp("release"), Path(sys.executable).with_name("uv")
    tree = subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY)
    subprocess.run(["tar", "-x"], input=tree, cwd=root, check=True)
    frozen = subprocess.check_output(
        [uv, "pip", "freeze", "--exclude-editable", "-p", sys.executable]
    )
    (root / "versions.txt").write_bytes(frozen)
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable], cwd=root, check=True)
    packages = [".[server,parquet]", "plyvel", "psutil", "pytest", "--constraint", "versions.txt"]
    subprocess.run([uv, "pip", "install", "-q", "-p", ".venv", *packages], cwd=root, check=True)
    return root / ".venv/bin/python"


@pytest.fixture(scope="module")
def servers(released_python, tmp_path_factory):
    config = every_format.write_all(tmp_path_factory.mktemp("formats"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "SERVER", [released_python, "-m", "batchwire_server"])
        old = Server(config)
    with old, Server(config) as new:
        yield old, new


def read_with(python, server):
    variables = {**os.environ, "PYTHONPATH": str(REPOSITORY / "tests")}
    return json.loads(subprocess.check_output([python, "-c", READER, server.url], env=variables))


def test_every_format_gives_the_same_bytes_and_resumes(released_python, servers):
    old, new = servers
    before = read_with(released_python, old)
    assert read_with(released_python, new) == before  # fingerprints and all
    for case, (first, state, rest) in before.items():
        name, number = case.split()
        steps = every_format.PIPELINES[name][int(number)]
        for server in servers:
            loader = server.loader(name, "train", batch_size=5, transforms=steps)
            assert digests(islice(loader, 2)) == first, case
            loader.load_state_dict(state)
            assert digests(islice(loader.forever(), 3)) == rest, case


def test_a_job_goes_on_across_versions_and_says_so_once(servers, caplog):
    url = ",".join(server.url for server in servers)
    both = batchwire.Loader(url, "cifar", batch_size=5)
    assert digests(islice(both.forever(), 90)) == digests(
        islice(servers[1].loader("cifar", batch_size=5).forever(), 90)
    )
    assert len([text for text in caplog.messages if "0.1.0" in text]) == 1
    with pytest.raises(batchwire.DataError, match="too old for kinds"):
        servers[0].loader("arrays", kinds={"y": "plain"}).batch(0)
