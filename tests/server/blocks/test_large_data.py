"""Datasets that are too large to index at the start, or to fit in the state folder."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import batchwire
from support.corpora import write_tokenizer
from support.harness import REPOSITORY, SERVER, joined, mount_namespace, wait_until
from support.sharded import (
    COUNTS,
    cache_bytes,
    objects_of,
    tar_members,
    write_bulky,
    write_img2dataset,
    write_shards,
)
from support.writers import write, write_parquet, write_tar

BLOCKS = {"shuffle": "blocks", "shuffle_window": 30}
BUDGET = 4 << 20


def prepare(*arguments, **options):
    command = [*SERVER, "prepare", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def fetched(store, ending):
    """Return the bytes of the matching objects that were asked for by a range, or whole."""
    total = 0
    for path, headers in store.requests:
        if path.endswith(ending) and path in store.objects:
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", headers["Range"] or "")
            total += int(wanted[2]) - int(wanted[1]) + 1 if wanted else len(store.objects[path])
    return total


def test_parquet_of_ten_times_the_budget_is_served_within_it(serve, tmp_path):
    data, state = write_bulky(tmp_path / "data", 20, 512, group_rows=64), tmp_path / "state"
    write_bulky(tmp_path / "data/val", 1, 10)
    server = serve(data, "--state", state, "--state-size", BUDGET, workers=2)
    with pytest.raises(
        batchwire.RequestError, match=r'copies of about 40\S* MiB.*shuffle="blocks"'
    ):
        len(server.loader("data", "train"))
    assert cache_bytes(state) < 1 << 20
    with pytest.raises(batchwire.RequestError, match="need about") as refusal:
        list(server.loader("data", "train", shuffle="blocks"))
    window, ids = int(re.search(r"shuffle_window=(\d+)", str(refusal.value))[1]), []
    for batch in server.loader(
        "data", "train", shuffle="blocks", shuffle_window=window, batch_size=50
    ):
        assert cache_bytes(state) <= BUDGET
        assert np.array_equal(batch["blob"][:, 0], batch["id"])
        ids += batch["id"].tolist()
    assert sorted(ids) == list(range(10_240)) != ids
    in_order = server.loader("data", "train", shuffle=False, batch_size=500, limit=2000)
    assert joined(in_order, "id") == list(range(2000))
    assert not server.loader("data", "val").dataset.fingerprint.startswith("blocks")
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_pass_fetches_each_block_once_and_leaves_none_behind(serve, bucket, tmp_path):
    bucket.objects |= objects_of(write_bulky(tmp_path / "data", 10, 512, group_rows=64), "/b/data")
    state = tmp_path / "state"
    server = serve("s3://b/data", "--state", state, "--state-size", "8M", env=bucket.env, workers=2)
    bucket.requests.clear()
    ranks = [
        server.loader(
            "data", shuffle="blocks", shuffle_window=256, rank=rank, world_size=2, prefetch=2
        )
        for rank in range(2)
    ]
    assert len(list(zip(*ranks, strict=True))) == 320
    stored = sum(map(len, bucket.objects.values()))
    assert 0.9 * stored < fetched(bucket, ".parquet") < 1.15 * stored  # The next pass has begun.
    wait_until(lambda: cache_bytes(state) < 4 << 20)


def test_bad_blocks_end_only_their_job_and_are_named(serve, tmp_path):
    for name in ("miscounted", "changed", "misordered", "fine"):
        write_img2dataset(tmp_path / "data" / name)
    write(tmp_path / "data/miscounted/00004_stats.json", '{"successes": 9}')
    members = tar_members(reversed(range(28, 38)))
    write_tar(tmp_path / "data/misordered/00004.tar", members)
    server = serve(*(tmp_path / "data").iterdir(), "--state", tmp_path / "state")
    with pytest.raises(batchwire.DataError, match=r"00004.tar has 10 samples, but 00004_stats"):
        list(server.loader("miscounted", on_error="replace", **BLOCKS))
    with pytest.raises(batchwire.DataError, match=r"00004.parquet does not list the samples"):
        list(server.loader("misordered", where="json.score > 0.2", **BLOCKS))
    loader = server.loader("changed", **BLOCKS)
    assert len(joined(loader, "id")) == sum(COUNTS)
    write_tar(tmp_path / "data/changed/00004.tar", members)
    with pytest.raises(batchwire.DataError, match=r"00004.tar.*changed|changed.*00004.tar"):
        list(loader)
    write(tmp_path / "data/miscounted/00004_stats.json", '{"successes": 10}')
    server.reload()
    for name in ("fine", "miscounted"):
        assert sorted(joined(server.loader(name, **BLOCKS), "id")) == list(range(sum(COUNTS)))


@pytest.mark.slow
def test_a_job_outlives_touched_files_lost_blocks_and_killed_helpers(serve, tmp_path):
    data, state = write_shards(tmp_path / "data", "tgz"), tmp_path / "state"
    server = serve(data, "--state", state, "--no-keep-fetched")
    job = {**BLOCKS, "steps_per_epoch": 40, "prefetch": 1, "batch_size": 1000 // 40}
    expected, found = joined(server.loader("data", **job), "id"), []
    for step, batch in enumerate(server.loader("data", **job)):
        found += batch["id"].tolist()
        if step == 3:
            for path in (state / "cache").glob("copy.*"):
                path.unlink(missing_ok=True)
        elif step == 12:
            for helper in server.block_helpers():
                helper.send_signal(signal.SIGKILL)
        elif step == 20:
            for path in data.iterdir():
                path.chmod(0o640)
    assert found == expected


@pytest.mark.slow
def test_a_full_disk_delays_blocks_and_replaces_no_sample(serve, tmp_path):
    data, state = write_shards(tmp_path / "data", "tgz"), tmp_path / "state"
    state.mkdir()
    mounting = f'mount -t tmpfs -o size=4m tmpfs {state} && exec "$@"'
    prefix = [*mount_namespace(), mounting, "sh"]
    server = serve(data, "--state", state, "--state-size", "1G", "--no-keep-fetched", prefix=prefix)
    loader = server.loader("data", on_error="replace", **BLOCKS)
    len(loader)
    inside = Path(f"/proc/{server.process.pid}/root{state}")
    for path in inside.glob("cache/copy.*"):
        path.unlink()
    with pytest.raises(OSError, match="No space"):
        (inside / "filler").write_bytes(bytes(4 << 20))
    threading.Timer(2, (inside / "filler").unlink).start()
    assert sorted(joined(loader, "id")) == list(range(sum(COUNTS)))
    assert not (inside / "filler").exists()


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_a_checkpoint_resumes_after_a_restart_with_more_shards(serve, tmp_path, shuffle):
    data, options = write_bulky(tmp_path / "data", 4, 50), ("--state", tmp_path / "state")
    options += ("--state-size", "16M")  # The server therefore starts by blocks.
    with serve(data, *options) as server, server.loader("data", shuffle=shuffle) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        expected = joined(batches, "id")
    write_bulky(tmp_path / "more", 5, 50).joinpath("00004.parquet").rename(data / "00004.parquet")
    server = serve(data, *options)
    resumed = server.loader("data", shuffle=shuffle)
    resumed.load_state_dict(state)
    assert joined(resumed, "id") == expected
    assert len(server.loader("data", shuffle=shuffle).dataset) == 250


def test_bad_samples_are_replaced_from_their_own_window(serve, tmp_path):
    for number in range(6):
        ids = [None if (number, row) == (2, 3) else 10 * number + row for row in range(10)]
        write_parquet(tmp_path / f"data/{number}.parquet", {"id": ids})
    job = {"shuffle": "blocks", "shuffle_window": 10, "batch_size": 10, "on_error": "replace"}
    batches = list(serve(tmp_path / "data", workers=0).loader("data", **job))
    assert sorted(len(set(each["id"] // 10)) for each in batches) == [1] * 6
    assert sum(joined(batches, "is_real")) == 59


@pytest.mark.slow
def test_after_prepare_a_server_downloads_no_shard_to_start_or_to_filter(serve, bucket, tmp_path):
    members = tar_members(range(10)) | {f"{n:06}.bin": bytes(1 << 20) for n in range(10)}
    shard = write_tar(tmp_path / "one.tar", dict(sorted(members.items()))).read_bytes()
    bucket.objects |= {f"/b/data/{n:05}.tar": shard for n in range(104)}
    options, total = ("s3://b/data", "--state", tmp_path / "state"), 104 * len(shard)
    for part in range(3):
        bucket.requests.clear()
        done = prepare(*options, "--part", f"{part}/3", env=bucket.env)
        assert done.stdout == f"data: part {part}/3 is prepared\n", done.stderr
        assert 0.3 * total < fetched(bucket, ".tar") < 0.4 * total
    for part in (0, 1, 1):
        bucket.requests.clear()
        done = prepare(*options, "--part", f"{part}/2", "--column", "json.score", env=bucket.env)
        assert done.returncode == 0, done.stderr
    assert fetched(bucket, ".tar") == 0  # The last run had nothing left to do.
    server = serve(*options, env=bucket.env)
    assert len(server.loader("data", shuffle="blocks", where="json.score > 0.65").dataset) == 312
    assert fetched(bucket, ".tar") < 0.03 * total


@pytest.mark.slow
def test_prepare_divides_tokenising_and_unpacking(serve, tmp_path):
    for number in range(4):
        write(tmp_path / f"texts/{number}.jsonl", json.dumps({"text": f"text {number} " * 50}))
    keys = json.dumps({"tokenizer": str(write_tokenizer(tmp_path / "tokenizer"))})
    rows, state = write_bulky(tmp_path / "rows", 4, 300, group_rows=100), tmp_path / "state"
    for data, work in [
        ((tmp_path / "texts", "--config", keys), "tokenising"),
        ((rows,), "unpacking"),
    ]:
        for part in range(2):
            done = prepare(*data, "--state", state, "--index", "--part", f"{part}/2")
            files = set(re.findall(rf"{work} \S+/(\d+)\.\w+ into", done.stdout + done.stderr))
            assert {n for n in map(int, files) if 0 < n < 3} == {2 - part}, done.stderr
        with serve(*data, "--state", state) as server:
            assert work not in server.log


@pytest.mark.slow
def test_the_slurm_script_takes_its_tasks_part(tmp_path):
    data, array = write_shards(tmp_path / "data", "tar"), {"ID": "3", "MIN": "1", "MAX": "4"}
    variables = {f"SLURM_ARRAY_TASK_{name}": value for name, value in array.items()}
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    command = [REPOSITORY / "deploy/prepare/slurm.sh", data, "--state", tmp_path / "state"]
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert done.stdout == "data: part 2/4 is prepared\n", done.stderr


@pytest.mark.slow
def test_prepare_says_what_is_wrong(tmp_path):
    data = write_shards(tmp_path / "data", "tar")
    for arguments, message in [
        (["--part", "3/3"], "expected I/N with I from 0 to N - 1"),
        (["--column", "txt"], "--column: unknown column 'txt'. Did you mean 'text'"),
        (["--state-size", "1K"], "not all results could be kept"),
    ]:
        done = prepare(data, "--state", tmp_path / str(len(message)), *arguments)
        assert done.returncode
        assert message in done.stderr


def test_shards_that_are_sorted_by_class_get_a_warning(serve, tmp_path, caplog):
    for number in range(4):
        write_parquet(tmp_path / f"sorted/{number}.parquet", {"label": [number] * 20})
        write_parquet(tmp_path / f"mixed/{number}.parquet", {"label": [0, 1, 2, 3] * 5})
    server = serve(tmp_path / "sorted", tmp_path / "mixed", workers=0)
    for name, window, is_warned in [
        ("mixed", 20, False),
        ("sorted", 80, False),
        ("sorted", 20, True),
    ]:
        list(server.loader(name, shuffle="blocks", shuffle_window=window))
        assert ("seem to be sorted by label" in caplog.text) == is_warned
