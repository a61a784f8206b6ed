"""Tests the choice among the configurations of a repository on the Hub."""

import json

import pytest

from batchwire_server.discovery.refusals import Refusal
from batchwire_server.errors import SetupError
from support.harness import write_images
from support.in_process import column, configure, opened
from support.refusals import pasted
from support.writers import write, write_mds, write_parquet

URL = "hf://datasets/me/set"
LANGUAGES = [f"{name}/{split}-0.parquet" for name in ("de", "en") for split in ("test", "train")]


def declared(name, **more):
    files = [{"split": split, "path": f"{name}/{split}-*"} for split in ("train", "test")]
    return {"config_name": name, "data_files": files, **more}


@pytest.fixture
def push(hub, tmp_path):
    """Return a function that pushes tables which each hold their own name, and a card."""

    def push(names, configs=None, branch="main"):
        for name in names:
            if name.endswith(".parquet"):
                write_parquet(tmp_path / "set" / name, {"file": [name]})
            else:
                write(tmp_path / "set" / name, f"file,n\n{name},1\n")
        if configs:
            write(tmp_path / "set/README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
        hub.push("me/set", tmp_path / "set", branch)

    return push


def served(sources):
    return {split: column(source, "file") for split, source in sources.items()}


@pytest.mark.parametrize("configs", [None, [declared("de"), declared("en")]])
def test_several_configurations_are_proposed_without_opening_any(hub, push, configs):
    push(LANGUAGES, configs)
    with pytest.raises(Refusal, match="configurations de, en, and no single default") as refusal:
        opened(URL)
    assert hub.count("files") == 0
    proposed = [each.keys for each in refusal.value.proposals]
    assert proposed == [{"path": URL, "config_name": name} for name in ("de", "en")]
    assert served(pasted(str(refusal.value))) == {"train": [LANGUAGES[1]], "test": [LANGUAGES[0]]}


@pytest.mark.parametrize("keys", [{}, {"format": "parquet"}])
def test_the_default_is_served_unless_another_is_named(push, tmp_path, keys):
    push(LANGUAGES, [declared("de"), declared("en", default=True)])

    def train(path, **more):
        return served(opened(configure(tmp_path, a={"path": path, **keys, **more})))["train"]

    assert train(URL) == ["en/train-0.parquet"]
    assert train(URL, config_name="de") == train("set", config_name="de") == ["de/train-0.parquet"]
    with pytest.raises(SetupError, match=r"unknown config_name 'fr'.*Valid: de, en"):
        train(URL, config_name="fr")
    with pytest.raises(SetupError, match="config_name needs a `path` that is the folder"):
        train(f"{URL}/de/*.parquet", config_name="de")


def test_a_parquet_conversion_has_a_configuration_for_each_folder(push, tmp_path):
    names = [f"{name}/{split}/0000.parquet" for name in "ab" for split in ("train", "test")]
    push(names, branch="refs/convert/parquet")
    entry = {"path": f"{URL}@refs/convert/parquet", "config_name": "b"}
    assert served(opened(configure(tmp_path, a=entry))) == {"train": names[2:3], "test": names[3:]}


def test_the_card_divides_tables_and_never_merges_two_splits(push):
    splits = {"train": "x.csv", "dev": "y.csv", "val": "z.csv"}
    files = [{"split": split, "path": path} for split, path in splits.items()]
    push([*splits.values(), "other.csv"], [{"data_files": files}])
    assert served(opened(URL)) == {split: [path] for split, path in splits.items()}


def test_a_configuration_of_mds_shards_is_read_with_its_index(push, tmp_path):
    write_mds(tmp_path / "set/a", {"file": "str"}, [[{"file": b"x"}], [{"file": b"y"}]])
    push(["preview.parquet"], [{"data_files": [{"split": "test", "path": "a/*"}]}])
    assert served(opened(URL)) == {"test": ["x", "y"]}


def test_a_declared_split_without_files_is_refused(push):
    push(["en/train-0.parquet"], [declared("en")])
    with pytest.raises(SetupError, match=r"'en' matches no files .* for the split 'test'"):
        opened(URL)


@pytest.mark.parametrize(
    "files",
    [
        {"data_dir": "small"},
        {"data_files": [{"split": s, "path": f"small/{s}/**"} for s in ("train", "test")]},
    ],
)
def test_a_configuration_of_images_keeps_its_classes(push, tmp_path, files):
    write_images(tmp_path / "set/small", {"train/a": 2, "train/b": 1, "test/a": 1, "test/b": 1})
    write_images(tmp_path / "set/large", {"train/c": 4})
    push([], [files, {"config_name": "large", "data_dir": "large"}])
    labels = {name: column(source, "label") for name, source in opened(URL).items()}
    assert labels == {"train": [0, 0, 1], "test": [0, 1]}
