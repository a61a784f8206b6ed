"""Opening shards from their counts, and the errors for blocks that are not as stated."""

import gc
import io
import json
import tarfile
from types import SimpleNamespace

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog import config
from batchwire_server.catalog.dataset_opener import resolved
from batchwire_server.catalog.jobs.block_tables import BlockTables
from batchwire_server.catalog.opening import Opening
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.errors import SetupError
from batchwire_server.formats.shards import webdataset_index
from batchwire_server.pipeline.block_order import BlockOrder
from batchwire_server.sources.blocks.block_source import blocks_of
from batchwire_server.state import State
from batchwire_server.storage import files
from support.sharded import COUNTS, tar_members, write_bulky, write_shards
from support.writers import example, tfrecord, write, write_parquet, write_tar


def opened(path, by_blocks=True, **keys):
    dataset, state = config.from_data(path, keys=keys), State(path.parent / "state")
    return resolved(dataset, state, opening=Opening(by_blocks)).opened.sources["train"]


def values(source, name):
    found = (source.read(np.array([index]), [name])[name][0] for index in range(len(source)))
    return [each if isinstance(each, str) else each.tolist() for each in found]


def listed(names):
    return dict(zip(names, COUNTS, strict=True))


TARS = [f"{n:05}.tar" for n in range(len(COUNTS))]
STATEMENTS = {
    "sizes.json": listed(TARS),
    "shardindex.json": {"shardlist": [{"url": n, "nsamples": c} for n, c in listed(TARS).items()]},
    "_info.json": {"splits": {"train": {"filenames": TARS, "shard_lengths": COUNTS}}},
}


@pytest.mark.parametrize("name", [*STATEMENTS, "_stats.json"])
def test_stated_counts_are_believed_until_a_shard_is_read(tmp_path, name):
    folder = write_shards(tmp_path / "data", "tar")
    if name in STATEMENTS:
        write(
            folder / name, "\ufeff" + json.dumps(STATEMENTS[name], indent=1).replace("\n", "\r\n")
        )
    for tar, count in listed(TARS).items() if name not in STATEMENTS else ():
        write(folder / f"{tar[:5]}{name}", json.dumps({"count": 99, "successes": count}))
    write_tar(folder / TARS[4], tar_members(range(3)))
    source = opened(folder)
    assert len(source) == sum(COUNTS)
    with pytest.raises(SetupError, match=rf"00004.tar has 3 samples, but \w*{name} states 10"):
        source.read(np.array([30]), ["id"])


def test_tensorflow_datasets_state_their_counts_as_text(tmp_path):
    folder = write_shards(tmp_path / "data", "tfrecord")
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(folder / f"toy-train.tfrecord-{number:05}-of-{len(COUNTS):05}")
    splits = [{"name": "train", "shardLengths": list(map(str, COUNTS))}]
    write(folder / "dataset_info.json", json.dumps({"name": "toy", "splits": splits}))
    write(folder / "toy-train.tfrecord-00004-of-00012", b"never read")
    assert len(opened(folder)) == sum(COUNTS)


@pytest.mark.parametrize(
    "text", ["", "[1, 2]", '{"00001.tar": -1}', '{"00001.tar": 0}', '{"00001.tar": 2.5}', "\xff"]
)
def test_shards_are_counted_if_a_file_states_nothing_or_that_they_are_empty(tmp_path, text):
    folder = write_shards(tmp_path / "data", "tar")
    write(folder / "sizes.json", text.encode("latin-1"))
    assert values(opened(folder), "id") == list(range(sum(COUNTS)))


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_one_file_of_rows_has_several_blocks(tmp_path, kind):
    folder = write_bulky(tmp_path / "data", 2, 300, kind=kind, group_rows=25)
    source, full = opened(folder), opened(folder, by_blocks=False)
    assert source.table.counts.tolist() == [75] * 8
    indices = np.random.default_rng(0).permutation(600)
    found = source.read(indices, ["id", "blob"])
    assert np.array_equal(found["blob"], full.read(indices, ["blob"])["blob"])
    assert found["id"].tolist() == indices.tolist()
    assert [source.key(n) for n in (80, 599)] == [full.key(n) for n in (80, 599)]


def test_arrow_with_dictionaries_keeps_its_values(tmp_path):
    def batch(words):
        column = pyarrow.array(words * 40_000, pyarrow.dictionary("int32", "string"))
        return pyarrow.record_batch({"word": column})

    for name, batches in [("0", [["a", "b"]] * 3), ("1", [["c", "d"], ["e", "f"]])]:
        with pyarrow.ipc.new_stream(
            write(tmp_path / f"data/{name}.arrow", b""), batch(["a"]).schema
        ) as out:
            for words in batches:
                out.write_batch(batch(words))
    source = opened(tmp_path / "data")
    assert source.table.counts.tolist() == [80_000] * 3 + [160_000]
    assert source.read(np.arange(1, 400_000, 80_000), ["word"])["word"] == list("bbbdf")


def test_partitions_gaps_classes_and_kept_rows_are_as_in_a_full_index(tmp_path):
    for number in range(5):
        columns = {"x": [1.5, None if number == 2 else 2.5], "ok": ["yes", "no"], "label": [0, 1]}
        columns |= {"extra": ["e", "f"]} if number != 3 else {}
        write_parquet(tmp_path / f"data/year={2000 + number}/0.parquet", columns, ["cat", "dog"])
    for keys in ({"missing": -1}, {"missing": -1, "keep": {"ok": "no"}}):
        source, full = (opened(tmp_path / "data", each, **keys) for each in (True, False))
        assert blocks_of(source)
        assert (source.schema, source.classes) == (full.schema, ["cat", "dog"])
        for name in full.schema:
            assert values(source, name) == values(full, name)
        assert source.key(4) == full.key(4)


def test_other_class_names_in_any_file_are_refused_at_the_start(tmp_path):
    for number in range(5):
        names = ["dog", "cat"] if number == 2 else ["cat", "dog"]
        write_parquet(tmp_path / f"data/{number}.parquet", {"label": [0, 1]}, names)
    with pytest.raises(SetupError, match=r"'dog' in \S+2.parquet"):
        opened(tmp_path / "data")


def test_a_split_column_keeps_held_out_rows_out_of_the_blocks_of_train(tmp_path):
    for number in range(4):
        columns = {
            "id": [2 * number, 2 * number + 1],
            "split": ["train", "test" if number == 2 else "train"],
        }
        write_parquet(tmp_path / f"data/{number}.parquet", columns)
    assert values(opened(tmp_path / "data"), "id") == [0, 1, 2, 3, 4, 6, 7]


@pytest.mark.parametrize(
    ("usual", "odd"), [(np.array([1]), np.array([1, 2])), (b"a", [b"a", b"b"])]
)
def test_a_record_with_more_values_than_the_probed_ones_is_never_cut_short(tmp_path, usual, odd):
    for number, value in enumerate([usual, odd, usual]):
        write(tmp_path / f"data/{number}.tfrecord", tfrecord(example({"x": value})))
    with pytest.raises(SetupError, match=r"1.tfrecord, record 0: 'x' has another number of values"):
        values(opened(tmp_path / "data"), "x")


def test_a_dotted_name_in_a_shard_that_was_not_probed_is_refused(tmp_path):
    for number, stem in enumerate(["a", "v1.2_b", "c"]):
        write_tar(tmp_path / f"data/{number}.tar", {f"{stem}.txt": b"x", f"d{number}.txt": b"y"})
    with pytest.raises(SetupError, match=r"1.tar: the member 'v1.2_b.txt' has a dot"):
        values(opened(tmp_path / "data"), "text")


NAMES = st.text("ab./_é", min_size=1, max_size=6) | st.just("long" * 30 + ".txt")


@given(
    members=st.lists(st.tuples(NAMES, st.integers(0, 1100), st.sampled_from([0, 0.5]))),
    style=st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    damage=st.none() | st.tuples(st.floats(0, 1), st.integers(1, 255)),
)
def test_the_quick_tar_parser_equals_tarfile(tmp_path_factory, members, style, damage):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=style) as archive:
        for name, size, time in members:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = size, time
            archive.addfile(entry, io.BytesIO(bytes(size)))
        end = archive.offset
    data = bytearray(packed.getvalue())
    if damage:
        data[int(damage[0] * end)] ^= damage[1]
    file = files.stored(write(tmp_path_factory.getbasetemp() / "quick.tar", bytes(data)))

    def outcome():
        try:
            return {
                n: each.tolist() for n, each in webdataset_index.index_members(file, False).items()
            }
        except SetupError as error:
            return str(error)

    quick = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(webdataset_index, "_plain_files", lambda opened, at: ())
        assert quick == outcome()


def test_a_task_that_outlives_its_table_spoils_no_later_job(tmp_path):
    source, objects = opened(write_shards(tmp_path / "data", "tar")), SharedObjects()
    everything = SimpleNamespace(table=None, key="", subset=SimpleNamespace(size=len(source)))

    def planned():
        windows, table = BlockTables(objects).get(source, everything, pb.Job(shuffle=True))
        return BlockOrder(windows, 77, True, table.values), table

    (late, table), positions = planned(), np.arange(len(source), dtype=np.uint64)
    del table
    gc.collect()
    assert not late.table.any()
    late.windows_at(positions)
    order, _held = planned()
    assert sorted(order.numbers(positions)) == list(range(len(source)))
