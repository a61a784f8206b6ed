"""Tests that a real server serves a repository on the Hub exactly like its local copy."""

import contextlib
import itertools
import os
import zipfile

import msgspec
import pytest

import batchwire
import batchwire_server
from support import every_format
from support.fake_hub import TOKEN, FakeHub
from support.harness import Server, digests, joined, run_python, server_command, write_images
from support.sharded import write_shards
from support.writers import write

URL = "hf://datasets/me/pets"
NAMES = [name for name in every_format.PIPELINES if name not in ("python", "demo")]
UNCACHED = ("--cache", 0, "--no-keep-fetched")


@pytest.fixture
def commit(hub, tmp_path):
    """Push a gated folder of 24 images, and return the commit."""
    hub.gated.add("me/pets")
    return hub.push("me/pets", write_images(tmp_path / "pets", {"cat": 12, "dog": 12}))


@pytest.mark.slow
def test_a_push_changes_neither_a_running_job_nor_its_checkpoint(hub, commit, serve, tmp_path):
    arguments = URL, "--state", tmp_path / "state", *UNCACHED
    first = serve(*arguments)
    assert f"reading {URL} at commit {commit}" in first.log
    expected = digests(first.loader("pets", batch_size=2))
    loader = first.loader("pets", batch_size=2, prefetch=1)
    batches = iter(loader)
    assert digests(itertools.islice(batches, 2)) == expected[:2]
    checkpoint = loader.state_dict()

    write_images(tmp_path / "other", {"cat": 14}, seed=100)
    hub.push("me/pets", tmp_path / "other")
    later = hub.push("me/pets", {"dog/0000.png": None})
    hub.expire_links()
    first.reload()
    assert f"at commit {later}" in first.log
    assert digests(batches) == expected[2:]
    assert len(joined(first.loader("pets", batch_size=1), "label")) == 25
    first.stop()

    second = serve(*arguments)
    resumed = second.loader("pets", batch_size=2)
    resumed.load_state_dict(checkpoint)
    assert digests(resumed) == expected[2:]

    written = [first.log.encode(), second.log.encode()]
    for path in filter(os.path.isfile, (tmp_path / "state").rglob("*")):
        written.append(path.read_bytes())
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                written += map(archive.read, archive.namelist())
    assert not any(TOKEN.encode() in each or b"Signature" in each for each in written)
    assert hub.count("unknown") == 0


@pytest.mark.slow
def test_a_rate_limit_is_neither_a_hang_nor_an_outage(hub, commit, serve, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_OUTAGE_TIMEOUT", "0.5")
    hub.throttle("api", 1, "Retry-After")
    server = serve(URL, "--sample-timeout", 1, *UNCACHED)
    assert hub.throttled == {"api": 1}
    hub.throttle("resolve", 2)
    assert sorted(joined(server.loader("pets", fields=["image", "index"]))) == list(range(24))
    assert 0 < hub.throttled["resolve"] <= 24
    assert "rate limit is reached; waiting 2 s" in server.log
    assert "hung" not in server.log


@pytest.mark.slow
def test_the_commands_and_private_servers_take_the_url(hub, commit):
    assert f"at commit {commit}" in server_command("inspect", URL)
    assert "24" in server_command("check", URL)
    code = "import batchwire, sys; print(len(batchwire.Loader(sys.argv[1], batch_size=4)))"
    assert run_python(code, f"local:{URL}@main") == "6\n"
    with batchwire_server.start(f"{URL}@main/c*", workers=1) as server:
        assert len(list(batchwire.Loader(server.url, "pets", batch_size=4))) == 3


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Yield two servers: one reads local files, and the other reads their copies on a Hub."""
    root = tmp_path_factory.mktemp("formats")
    local = every_format.write_all(root)
    datasets = msgspec.toml.decode(local.read_text())["datasets"]
    remote = {name: {**datasets[name], "path": f"{URL}/{datasets[name]['path']}"} for name in NAMES}
    named = write(root / "remote.toml", msgspec.toml.encode({"datasets": remote}))
    with FakeHub() as hub, contextlib.ExitStack() as stack:
        hub.push("me/pets", root)
        keys = {**os.environ, **hub.variables(root / "hf")}
        yield [stack.enter_context(Server(each, "--cache", 0, env=keys)) for each in (local, named)]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_format_gives_the_bytes_and_digests_of_its_local_copy(copies, name):
    def read(server):
        steps = every_format.PIPELINES[name][0]
        loader = server.loader(name, "train", transforms=steps, batch_size=5)
        return digests(loader), loader.dataset, loader.state_dict()

    assert read(copies[1]) == read(copies[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_blocks_from_the_hub_give_the_batches_of_a_local_copy(hub, serve, tmp_path, kind):
    hub.push("me/shards", write_shards(tmp_path / "copy", kind))
    server = serve("hf://datasets/me/shards", tmp_path / "copy", *UNCACHED)
    found, expected = (
        joined(server.loader(name, shuffle="blocks", shuffle_window=30), "id")
        for name in ("shards", "copy")
    )
    assert found == expected != sorted(found) == list(range(100))
