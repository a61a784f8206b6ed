"""Tests which shard files make up a dataset, and that they are read however they are packed."""

import json
import re
import tarfile
import zlib

import numpy as np
import pyarrow as pa
import pytest

from support.harness import noise
from support.in_process import column, opened, sample
from support.refusals import pasted, refused
from support.writers import example, picture, tfrecord, write, write_parquet, write_tar

FRAMES = [noise(4, 6, n) for n in range(3)]
PNG = picture(FRAMES[0])


def test_two_kinds_of_shard_are_not_halved(tmp_path):
    write_tar(tmp_path / "0.tar", {"0.png": PNG})
    write_parquet(tmp_path / "0.parquet", {"url": ["u"]})
    lines = re.findall(r"datasets\.\S+ = \{.*?\}", refused(tmp_path))
    served = [list(pasted(f"with this line: {line}")["train"].schema) for line in lines]
    assert sorted(served) == [["image"], ["url"]]


def test_shards_that_are_in_no_split_are_told_of(tmp_path, caplog):
    for folder in ("train", "extra", "dev"):
        write_tar(tmp_path / folder / "0.tar", {"0.png": PNG})
    assert set(opened(tmp_path)) == {"train", "val"}
    assert "passed over 1 .tar (" in caplog.text and "extra/0.tar)" in caplog.text
    write_tar(tmp_path / "val/0.tar", {"0.png": PNG})
    assert "would both be the split 'val'" in refused(tmp_path)


def test_sparks_folders_and_names_are_one_dataset_but_a_delta_table_is_refused(tmp_path):
    jobs = ("3f2a9c1e-7b4d-4e8a-9c3b-5d6e7f8a9b0c", "aa11bb22-cdef-4abc-8def-0123456789ab")
    for split in ("train", "test"):
        write(tmp_path / f"{split}.parquet/_SUCCESS", "")
        for n, job in enumerate(jobs):
            write_parquet(
                tmp_path / f"{split}.parquet/part-0000{n}-{job}-c000.snappy.parquet", {"x": [n]}
            )
    assert {name: column(each, "x") for name, each in opened(tmp_path).items()} == {
        "test": [0, 1],
        "train": [0, 1],
    }
    assert column(opened(tmp_path / "test.parquet")["train"], "x") == [0, 1]
    write(tmp_path / "test.parquet/_delta_log/0.json", "{}")
    assert "Delta Lake" in refused(tmp_path / "test.parquet")


def write_arrow(path, numbers, new=pa.ipc.new_stream):
    features = {"label": {"names": ["a", "b", "c"]}, "fine": {"names": ["x", "y"]}}
    images = [{"bytes": picture(FRAMES[n]), "path": None} for n in numbers]
    table = pa.table(
        {"image": images, "label": numbers, "fine": [1] * len(numbers)},
        metadata={"huggingface": json.dumps({"info": {"features": features}})},
    )
    with new(write(path, ""), table.schema) as writer:
        writer.write_table(table, 1)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow_files_are_served_whole_or_refused(tmp_path, new):
    path = write_arrow(tmp_path / "a.arrow", [2, 0], new)
    source = opened(path)["train"]
    assert (column(source, "label"), column(source, "image")[0]) == ([2, 0], FRAMES[2].tolist())
    assert (source.classes, source.other_classes) == (["a", "b", "c"], {"fine": ["x", "y"]})
    content = path.read_bytes()
    for size in range(len(content)):
        assert "not a whole Arrow file" in refused(
            write(tmp_path / f"{size}.arrow", content[:size])
        )


def test_a_saved_dataset_is_the_files_that_it_lists(tmp_path):
    write(tmp_path / "dataset_dict.json", json.dumps({"splits": ["train", "unsupervised"]}))
    for split in ("train", "unsupervised"):
        for name, numbers in (
            ("data-1", [0]),
            ("data-0", [1, 2]),
            ("cache-f00", [0]),
            ("old", [0]),
        ):
            write_arrow(tmp_path / split / f"{name}.arrow", numbers)
        listed = [{"filename": f"data-{n}.arrow"} for n in range(2)]
        write(tmp_path / split / "state.json", json.dumps({"_data_files": listed}))
    served = {name: column(each, "label") for name, each in opened(tmp_path).items()}
    assert served == {"train": [1, 2, 0], "unsupervised": [1, 2, 0]}
    (tmp_path / "train/data-1.arrow").unlink()
    assert "lists data-1.arrow, which is not there" in refused(tmp_path)


@pytest.mark.parametrize(
    "name", ["a.tfrecord", "a.record", "a.record-00000-of-00001", "a.tfrecord.zz"]
)
def test_records_may_be_compressed_with_zlib(tmp_path, name):
    content = zlib.compress(b"".join(tfrecord(example({"label": np.array([n])})) for n in range(3)))
    assert column(opened(write(tmp_path / name, content).parent)["train"], "label") == [0, 1, 2]
    assert "cut short" in refused(write(tmp_path / name, content[:-2]))


@pytest.mark.parametrize("length", [0x9C78, 0x088B1F])
def test_a_record_whose_length_looks_like_a_compression_is_plain(tmp_path, length):
    overhead = len(example({"raw": bytes(length)})) - length
    path = write(tmp_path / "a.tfrecord", tfrecord(example({"raw": bytes(length - overhead)})))
    assert int.from_bytes(path.read_bytes()[:8], "little") == length
    assert sample(opened(path)["train"], 0)["raw"].size == length - overhead


def test_a_member_that_tar_stored_once_is_in_both_samples(tmp_path):
    write(tmp_path / "0.txt", "same")
    (tmp_path / "1.txt").hardlink_to(tmp_path / "0.txt")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("0.txt", "1.txt"):
            archive.add(tmp_path / name, name)
    assert column(opened(tmp_path / "a.tar")["train"], "text") == ["same", "same"]
