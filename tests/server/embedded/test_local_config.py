"""Tests that `config=` gives a `local:` server the same keys as a .toml file would."""

import gc

import numpy as np
import pytest

import batchwire
from batchwire._shared.local_server.local_folders import shared_folder
from support.media_files import write_tree


@pytest.fixture(autouse=True)
def no_loader_outlives_its_test():
    yield
    gc.collect()


def loader(root, **arguments):
    return batchwire.Loader(f"local:{root}", batch_size=4, shuffle=False, **arguments)


def proposed_config(root, **arguments):
    with pytest.raises(batchwire.RequestError) as caught:
        len(loader(root, **arguments))
    assert ".toml" not in str(caught.value)
    return eval(str(caught.value).rpartition("pass this argument: config=")[2])


def test_a_refusal_prints_the_argument_that_serves_the_data(tmp_path):
    table = "file,age,site\na.jpg,30.5,x\nb.jpg,,y\n"
    root = write_tree(tmp_path / "d", ["a.jpg", "b.jpg"], {"train.csv": table})
    config = proposed_config(root)
    assert config["format"] == "image-table"
    batch = loader(root, config=config).batch(0)
    np.testing.assert_array_equal(batch["age"], [30.5, np.nan])
    assert batch["site"] == ["x", "y"]


@pytest.mark.slow
def test_paths_start_at_the_working_folder_and_each_config_has_its_own_server(
    tmp_path, monkeypatch
):
    write_tree(tmp_path, ["d/a.jpg", "d/b.jpg", "d/c.jpg"], {"ages.csv": "id,age\nb,2\na,1\n"})
    monkeypatch.chdir(tmp_path)
    config = {"ignore": ["c.*"], "join": {"table": "ages.csv", "on": "id"}}
    joined, plain = loader("d", config=config), loader("d")
    assert joined.dataset.column("age").tolist() == [1, 2] and len(plain.dataset) == 3
    assert shared_folder("d", config='{"a": 1}') != shared_folder("d", config='{"a": 2}')


@pytest.mark.parametrize(
    ("url", "config", "cause"),
    [
        ("127.0.0.1:1", {"ignore": ["a"]}, "only with local:PATH"),
        ("local:a.toml", {"ignore": ["a"]}, "only with local:PATH"),
        ("local:a", ["ignore"], "a dict of a dataset's keys"),
        ("local:a", {"ignore": [print]}, "with plain values"),
        ("local:a", {"ignore": ["a" * 2**20]}, "at most 1 MiB"),
    ],
)
def test_a_config_that_cannot_apply_is_refused_at_once(url, config, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        batchwire.Loader(url, batch_size=1, config=config)
