"""Tests how the `image-folder` format finds classes, splits and files, and what it refuses."""

import os
import shutil

import pytest

import batchwire
from batchwire_server.errors import SetupError
from support.harness import joined, noise, refusal, save, write_images
from support.in_process import opened


def keys(source):
    return [source.key(index) for index in range(len(source))]


@pytest.mark.parametrize(
    ("val", "labels"), [({"b": 1, "c": 1}, [1, 2]), ({"a": 1, "b": 0, "c": 1}, [0, 2])]
)
def test_a_class_has_one_label_in_all_splits(serve, tmp_path, val, labels):
    write_images(tmp_path / "train", {"a": 1, "b": 1, "c": 1})
    (write_images(tmp_path / "val", val) / "b").mkdir(exist_ok=True)
    loader = serve(tmp_path).loader(tmp_path.name, "val")
    assert joined(loader, "label") == labels
    assert loader.dataset.class_to_idx == {"a": 0, "b": 1, "c": 2}


def test_a_class_that_train_lacks_stops_start_up(tmp_path):
    write_images(tmp_path, {"train/a": 1, "train/b": 1, "val/b": 1, "val/d": 1})
    assert f"{tmp_path}/val/d: expected a known class" in refusal(tmp_path)


def test_classes_and_files_are_sorted_as_in_torchvision(tmp_path):
    write_images(tmp_path, {"1": 1, "2": 1, "10": 1, "1/deep": 1, "1-b": 1})
    source = opened(tmp_path)["train"]
    assert source.classes == ["1", "1-b", "10", "2"]
    assert [key.removesuffix("/0000.png") for key in keys(source)] == [
        *("1", "1/deep", "1-b", "10", "2")
    ]


def test_hidden_and_special_files_change_nothing(tmp_path):
    before = opened(write_images(tmp_path, {"a": 2, "b": 2}))["train"]
    for name in (".DS_Store", "a/._a.jpg", ".ipynb_checkpoints/a.jpg", "__MACOSX/a/b.jpg"):
        save(noise(2, 2), tmp_path / name, format="JPEG")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "b/pipe.jpg")
    after = opened(tmp_path)["train"]
    assert (keys(after), after.classes) == (keys(before), before.classes)
    assert after.fingerprint == before.fingerprint


def test_a_flat_folder_has_no_labels_and_what_is_passed_over_is_counted(serve, tmp_path):
    write_images(tmp_path, {".": 3})
    (tmp_path / "notes").mkdir()
    for name in ("a.txt", "notes/b.TXT", "c.cr2", "LICENSE"):
        (tmp_path / name).touch()
    server = serve(tmp_path)
    assert list(server.loader(tmp_path.name).batch(0)) == ["image"]
    for part in ("splits train (3)", "passed over", "/a.txt", "notes/b.TXT", "1 .cr2"):
        assert part in server.log


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["Train/a", "VAL/a", "test"], {"train": ["a"], "val": ["a"], "test": []}),
        (["training/a", "testing/a"], {"train": ["a"], "test": ["a"]}),
        (["train/a", "unlabelled"], {"train": ["a"]}),
        (["car", "train"], {"train": ["car", "train"]}),
        (["val/a", "test/b"], {"val": ["a", "b"], "test": ["a", "b"]}),
    ],
)
def test_splits_are_found_from_the_folders(tmp_path, folders, expected):
    sources = opened(write_images(tmp_path, dict.fromkeys(folders, 1)))
    assert {name: list(source.classes) for name, source in sources.items()} == expected


@pytest.mark.parametrize(
    ("folders", "message"),
    [({"train": 1, "test": 1, "car": 1}, "look like splits"), ({".": 5, "small": 5}, "neither")],
)
def test_an_ambiguous_layout_is_refused(tmp_path, folders, message):
    with pytest.raises(SetupError, match=message):
        opened(write_images(tmp_path, folders))


def test_a_broken_link_is_not_skipped_silently(tmp_path):
    (write_images(tmp_path, {"a": 1}) / "a/gone.jpg").symlink_to(tmp_path / "nowhere")
    with pytest.raises(SetupError, match=r"a/gone\.jpg"):
        opened(tmp_path)


@pytest.mark.slow
def test_a_missing_or_empty_folder_stops_start_up(tmp_path):
    (tmp_path / "empty").mkdir()
    (write_images(tmp_path / "half", {"train/a": 1}) / "val/a").mkdir(parents=True)
    for name, named in (("missing", "missing"), ("empty", "empty"), ("half", "half/val")):
        message = refusal(tmp_path / name)
        assert str(tmp_path / named) in message
        assert f"user id {os.getuid()}" in message


@pytest.mark.parametrize("closed", [".", "b", "a/0000.png"])
def test_an_unreadable_folder_stops_start_up(tmp_path, closed, monkeypatch):
    (write_images(tmp_path / "data", {"a": 1, "b": 1}) / closed).chmod(0)
    if os.getuid() == 0:  # root can read any file unless it drops these capabilities
        if not shutil.which("setpriv"):
            pytest.skip("running as root, without setpriv")
        from support import harness

        dropped = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", *harness.SERVER]
        monkeypatch.setattr(harness, "SERVER", dropped)
    message = refusal(tmp_path / "data")
    (tmp_path / "data" / closed).chmod(0o700)
    assert f"{tmp_path / 'data' / closed} as user id {os.getuid()}: Permission denied" in message


def test_odd_names_stay_text(serve, tmp_path):
    write_images(tmp_path, {"a\x1b[31m": 1})
    (tmp_path / "a\x1b[31m" / os.fsdecode(b"line\nbreak\xff.jpg")).write_bytes(b"no")
    server = serve(tmp_path)
    listed = server.loader(tmp_path.name, fields=["key"], shuffle=False).batch(0)["key"]
    assert listed[1] == "a\x1b[31m/line\nbreak\\udcff.jpg"
    with pytest.raises(batchwire.DataError, match=r"line\\nbreak") as caught:
        server.loader(tmp_path.name).batch(0)
    server.wait_for("not an image")
    assert "\x1b" not in server.log + str(caught.value)
