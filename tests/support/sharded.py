"""Sharded datasets in every format that has blocks. A sample's `id` says which one it is."""

import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet

from support.writers import (
    example,
    parent_made,
    tfrecord,
    write,
    write_mds,
    write_tar,
)

COUNTS = (7, 12, 0, 9, 10, 1, 11, 8, 10, 13, 9, 10)
"""The samples in each shard."""
KINDS = ("tar", "tgz", "tfrecord", "tfrecord.gz", "parquet", "arrow", "feather", "mds", "mds.gz")


def ids_by_shard(counts=COUNTS):
    """Return the range of ids in each shard."""
    ends = np.cumsum(counts).tolist()
    return [range(end - count, end) for end, count in zip(ends, counts, strict=True)]


def shard_of(ids, counts=COUNTS):
    """Return the number of the shard that holds each id."""
    return np.cumsum(counts).searchsorted(ids, "right")


def meta(number):
    """Return a sample's JSON values."""
    return {"score": number % 10 / 10, "lang": ("en", "de", None)[number % 3]}


def tar_members(ids):
    """Return the members of a tar shard with these samples."""
    return {
        name: data
        for n in ids
        for name, data in [
            (f"{n:06}.id", b"%d" % n),
            (f"{n:06}.txt", b"text %d" % n),
            (f"{n:06}.json", json.dumps(meta(n)).encode()),
        ]
    }


def _table(ids):
    columns = {"id": list(ids), "text": [f"text {n}" for n in ids]}
    columns["json"] = [json.dumps(meta(n)) for n in ids]
    schema = pyarrow.schema({"id": "int64", "text": "string", "json": "string"})
    return pyarrow.table(columns, schema)


def write_shards(folder, kind, counts=COUNTS):
    """Write a dataset with the fields `id`, `text` and `json`, and return its folder."""
    shards = ids_by_shard(counts)
    if kind.startswith("mds"):
        rows = [
            [
                {
                    "id": np.int64(n).tobytes(),
                    "json": json.dumps(meta(n)).encode(),
                    "text": b"text %d" % n,
                }
                for n in ids
            ]
            for ids in shards
        ]
        write_mds(folder, {"id": "int", "json": "json", "text": "str"}, rows, kind != "mds")
        return folder
    for number, ids in enumerate(shards):
        path = parent_made(folder / f"{number:05}.{kind}")
        if kind in ("tar", "tgz"):
            write_tar(path, tar_members(ids))
        elif kind.startswith("tfrecord"):
            features = (
                {"id": np.array([n]), "text": b"text %d" % n, "json": json.dumps(meta(n)).encode()}
                for n in ids
            )
            data = b"".join(tfrecord(example(each)) for each in features)
            write(path, gzip.compress(data) if kind.endswith("gz") else data)
        elif kind == "parquet":
            pyarrow.parquet.write_table(_table(ids), path)
        else:
            new = pyarrow.ipc.new_stream if kind == "arrow" else pyarrow.ipc.new_file
            with new(path, _table(ids).schema) as writer:
                writer.write_table(_table(ids), max_chunksize=4)
    return folder


def write_img2dataset(folder, counts=COUNTS):
    """Write tar shards with img2dataset's files beside each. Every third URL has failed."""
    write_shards(folder, "tar", counts)
    for number, ids in enumerate(ids_by_shard(counts)):
        rows = []
        for n in ids:
            rows.append({"key": f"{n:06}", "status": "success", **meta(n)})
            failed = {"key": f"x{n}", "status": "failed_to_download", "score": 0.9, "lang": "en"}
            rows += [failed] * (n % 2)
        schema = {"key": "string", "status": "string", "score": "float64", "lang": "string"}
        table = pyarrow.Table.from_pylist(rows, pyarrow.schema(schema))
        pyarrow.parquet.write_table(table, folder / f"{number:05}.parquet")
        stats = {"count": len(rows), "successes": len(ids)}
        write(folder / f"{number:05}_stats.json", json.dumps(stats))
    return folder


def write_bulky(folder, files, rows, row_bytes=4096, kind="parquet", group_rows=None):
    """Write rows with an `id`, and a `blob` of random bytes that begins with its id."""
    for number in range(files):
        ids = np.arange(number * rows, (number + 1) * rows)
        blobs = np.random.default_rng(number).integers(0, 2**62, (rows, row_bytes // 8))
        blobs[:, 0] = ids
        blob = pyarrow.FixedSizeListArray.from_arrays(blobs.ravel(), row_bytes // 8)
        table, path = pyarrow.table({"id": ids, "blob": blob}), folder / f"{number:05}.{kind}"
        if kind == "parquet":
            options = {"use_dictionary": False, "row_group_size": group_rows}
            pyarrow.parquet.write_table(table, parent_made(path), **options)
        else:
            new = pyarrow.ipc.new_stream if kind == "arrow" else pyarrow.ipc.new_file
            with new(parent_made(path), table.schema) as writer:
                writer.write_table(table, max_chunksize=group_rows)
    return folder


def objects_of(folder, prefix):
    """Return a folder's files as the objects of a `FakeStore`."""
    paths = (each for each in folder.rglob("*") if each.is_file())
    return {f"{prefix}/{each.relative_to(folder)}": each.read_bytes() for each in paths}


def cache_bytes(state):
    """Return the size of a state folder's cache, while a server may be changing it."""
    total = 0
    for path in (state / "cache").iterdir():
        try:
            total += path.stat().st_size
        except FileNotFoundError:
            continue
    return total
