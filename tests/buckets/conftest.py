import os

import pytest

import object_store
from harness import tool


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    with object_store.minio(tool("minio"), tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture
def relay(store):
    with object_store.Relay(store.port) as running:
        yield running


@pytest.fixture
def keys(relay):
    """A server's environment, for the store behind the relay."""
    return {**os.environ, **object_store.variables_for(relay.endpoint)}


@pytest.fixture
def serve_bucket(serve, keys, tmp_path):
    def start(*arguments, **options):
        return serve(*arguments, "--cache", 0, "--state", tmp_path / "state", env=keys, **options)

    return start
