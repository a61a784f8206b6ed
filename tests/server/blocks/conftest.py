"""The same shards in every format, on two servers that differ in all that must not matter."""

import os

import pytest

import object_store
from support.fake_store import FakeStore
from support.harness import Server
from support.sharded import KINDS, objects_of, write_img2dataset, write_shards
from support.writers import configure

NAMES = (*KINDS, "img2dataset")


def environment_for(store):
    """Return the environment in which a server finds its S3 buckets in this store."""
    return os.environ | object_store.variables_for(store.endpoint)


@pytest.fixture
def bucket():
    """Return an empty store, whose `env` is the environment for a server that reads from it."""
    with FakeStore({}) as store:
        store.env = environment_for(store)
        yield store


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    root = tmp_path_factory.mktemp("shards")
    for kind in KINDS:
        write_shards(root / kind, kind)
    write_img2dataset(root / "img2dataset")
    return root


@pytest.fixture(scope="module")
def near(shards, tmp_path_factory):
    """A server that reads local files, and builds their full indexes at its start."""
    folder = tmp_path_factory.mktemp("near")
    config = configure(folder, **{f'"{n}"': {"path": str(shards / n)} for n in NAMES})
    with Server(config, "--state", folder / "state", workers=2) as server:
        yield server
    assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def far(shards, tmp_path_factory):
    """A server that reads the same files from a bucket, and keeps no block after its use."""
    folder = tmp_path_factory.mktemp("far")
    config = configure(folder, **{f'"{n}"': {"path": f"s3://data/{n}"} for n in NAMES})
    with (
        FakeStore(objects_of(shards, "/data")) as store,
        Server(
            *(config, "--state", folder / "state", "--no-keep-fetched"), env=environment_for(store)
        ) as server,
    ):
        server.store = store
        yield server
    assert "Traceback" not in server.log
