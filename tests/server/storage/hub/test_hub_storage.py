"""Tests URLs, listings, reads, errors and rate limits of the Hub's storage, in this process."""

import email.utils
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from batchwire_server.catalog import config
from batchwire_server.engine.worker.task_errors import failure_of
from batchwire_server.errors import SetupError
from batchwire_server.runtime.processes.parallel import in_threads
from batchwire_server.storage import files
from batchwire_server.storage.base import FileChanged
from batchwire_server.storage.buckets import bucket_storage
from batchwire_server.storage.hub import downloads, rate_limits
from support.fake_hub import TOKEN
from support.harness import free_port
from support.in_process import opened
from support.writers import write

URL = "hf://datasets/me/set"
DATA = np.random.default_rng(0).bytes(1 << 20)


def path_of(url):
    return config.from_data(url).paths[0]


def stored(name):
    return files.stored(path_of(f"{URL}/{name}"))


@pytest.mark.parametrize(
    ("written", "reference"),
    [
        ("", "main"),
        ("@v1.0", "v1.0"),
        ("@refs/pr/12", "refs/pr/12"),
        ("@refs/convert/parquet", "refs/convert/parquet"),
        ("@refs%2Fconvert%2Fparquet", "refs/convert/parquet"),
        ("@fix%2Flabels", "fix/labels"),
    ],
)
def test_a_revision_is_pinned_to_its_commit(hub, written, reference):
    name = "a b/100%@é#?.bin"
    hub.push("me/set.v2", {name: b"main"})
    commit = hub.push("me/set.v2", {name: b"ours"}, reference)
    dataset = config.from_data(f"{URL}.v2{written}/{name}")
    hub.push("me/set.v2", {name: b"late"}, reference)
    assert (dataset.name, str(dataset.paths[0])) == ("set.v2", f"{URL}.v2@{commit}/{name}")
    assert files.stored(dataset.paths[0]).whole.read() == b"ours"
    assert path_of(str(dataset.paths[0])) == dataset.paths[0]


def test_all_urls_of_a_configuration_follow_one_commit(hub):
    old = hub.push("me/set", {"a.txt": "1"})
    new = hub.push("me/set", {"a.txt": "2"})
    keys = {"format": "image-list", "path": [f"{URL}/{{0..9}}.txt"], "root_folder": URL}
    dataset = config.from_data(URL, keys=keys)
    assert str(config.with_keys(dataset, keys).settings.root_folder) == f"{URL}@{new}"
    assert hub.count("api") == 1
    as_snapshot = config.with_keys(dataset, keys | {"path": f"{URL}@{old}/a.txt"})
    assert str(as_snapshot.settings.root_folder) == f"{URL}@{old}"


def test_only_a_changed_file_gets_a_new_stamp(hub):
    names = {"same.bin": b"1", "same.txt": b"1", "edited.bin": b"1", "edited.txt": b"1"}
    hub.push("me/set", names)
    before = [stored(name).stamp for name in names]
    hub.push("me/set", {"edited.bin": b"2", "edited.txt": b"2"})
    kept = [stored(name).stamp == stamp for name, stamp in zip(names, before, strict=True)]
    assert kept == [True, True, False, False]


def test_many_folders_are_listed_in_few_calls(hub):
    names = sorted(f"data/{a}/{b:02}/{c}.bin" for a in "abc" for b in range(40) for c in range(3))
    hub.push("me/set", dict.fromkeys(names, b"x"))
    hub.page_size = 100
    assert files.names_below(path_of(URL)) == names
    assert hub.count("api") <= 20  # There are 125 folders.
    before = hub.count("api")
    assert files.names_below(path_of(URL)) == names
    assert hub.count("api") == before + 1


def test_a_small_part_of_a_vast_repository_is_listed_alone(hub):
    wanted = [f"{number:02}.bin" for number in range(25)]
    names = [f"large/{number}.bin" for number in range(2000)] + [f"part/{n}" for n in wanted]
    hub.push("me/set", dict.fromkeys(names, b"x"))
    hub.page_size = 10
    assert files.names_below(path_of(f"{URL}/part")) == wanted
    assert hub.count("api") <= 8
    assert not any(files.exists(path_of(f"{URL}/{n}")) for n in ("no/a", "part/00.bin/a", "../a"))


@pytest.mark.parametrize("name", ["a.bin", "a.jsonl"])
def test_a_file_is_resolved_once_for_all_reads(hub, name):
    hub.push("me/set", {name: DATA})
    file = stored(name)
    ranges = [(start, size) for start in range(0, 8000, 1000) for size in (7, 500_000)]
    found = in_threads(lambda each: file.read(*each), ranges)
    assert list(found) == [DATA[start : start + size] for start, size in ranges]
    with file.open() as whole:
        assert whole.read() == DATA
    assert hub.count("resolve") == 1
    assert hub.count("cache") <= 1


def test_large_ranges_are_read_in_parts_outside_python(hub, monkeypatch):
    monkeypatch.delattr(downloads.Download, "_fetch_in_session")
    hub.push("me/set", {"a.bin": DATA * 17})
    assert stored("a.bin").read(5, (17 << 20) - 5) == (DATA * 17)[5:]
    assert hub.count("files") == 3


@pytest.mark.parametrize("size", [100, 500_000])
def test_an_expired_link_is_renewed_and_never_gets_the_token(hub, size):
    hub.push("me/set", {"a.bin": DATA})
    hub.private.add("me/set")
    file = stored("a.bin")
    assert file.read(0, size) == DATA[:size]
    hub.expire_links()
    assert set(in_threads(lambda _: file.read(9, size), range(8))) == {DATA[9 : 9 + size]}
    assert hub.count("resolve") == 2
    sent = {(each.kind, each.headers["Authorization"]) for each in hub.requests}
    assert sent == {("api", f"Bearer {TOKEN}"), ("resolve", f"Bearer {TOKEN}"), ("files", None)}
    assert not any(secret in pickle.dumps(file) for secret in (TOKEN.encode(), b"Signature"))


def test_a_link_that_is_always_refused_is_an_error_without_the_signature(hub):
    hub.push("me/set", {"a.bin": DATA})
    hub.faults["files"] = [403] * 9
    with pytest.raises(OSError, match=r"file server answers 403.*/a\.bin") as error:
        stored("a.bin").read(0, 10)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(("name", "size"), [("a.bin", 99), ("a.bin", 900_000), ("a.txt", 99)])
def test_brief_faults_do_not_change_the_bytes(hub, name, size):
    hub.push("me/set", {name: DATA})
    hub.faults |= {"api": [502], "resolve": [503], "cache": ["cut"], "files": ["cut", 500, "cut"]}
    assert stored(name).read(3, size) == DATA[3 : 3 + size]


def test_a_mirror_that_sends_large_files_itself_is_read_by_ranges(hub):
    hub.push("me/set", {"a.bin": DATA})
    hub.redirects = False
    hub.private.add("me/set")
    assert stored("a.bin").read(5, 500_000) == DATA[5:500_005]
    assert hub.requests[-1].headers["Range"] == "bytes=5-500004"


@pytest.mark.parametrize(
    ("name", "sent"), [("a.txt", DATA[::-1]), ("a.bin", DATA + b"x")], ids=["hash", "size"]
)
def test_content_that_contradicts_the_listing_is_refused(hub, name, sent):
    hub.push("me/set", {name: DATA})
    hub.blobs = dict.fromkeys(hub.blobs, sent)
    with pytest.raises(FileChanged):
        stored(name).read(0, 500_000)


def test_a_rate_limit_holds_back_all_threads_and_counts_as_progress(hub, monkeypatch):
    names = [f"{number}.bin" for number in range(8)]
    hub.push("me/set", {name: name for name in names})
    listed, ticks = list(map(stored, names)), []
    monkeypatch.setattr(bucket_storage, "on_arrival", lambda: ticks.append(time.monotonic()))
    monkeypatch.setenv("BATCHWIRE_OUTAGE_TIMEOUT", "0.1")
    hub.throttle("resolve", 1)
    with monkeypatch.context() as as_worker:
        as_worker.setattr(bucket_storage, "waits_out_outages", False)
        with pytest.raises(rate_limits.RateLimited, match="for another 2 s") as error:
            listed[0].whole.read()
    assert failure_of(error.value, "a").patience > 3600
    assert list(in_threads(lambda file: file.whole.read().decode(), listed)) == names
    assert hub.throttled == {"resolve": 1}
    assert len(ticks) > 8 * 5


def test_the_time_to_wait_comes_from_either_header():
    assert rate_limits.stated_seconds({"ratelimit": '"pages";r=9;t=200, "api";r=0;t=55'}) == 55
    assert rate_limits.stated_seconds({"ratelimit": '"api";r=9;t=55', "retry-after": "7"}) == 7
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert 90 < rate_limits.stated_seconds({"retry-after": date}) <= 100
    assert rate_limits.stated_seconds({"retry-after": "soon"}) == 10


@pytest.mark.parametrize(
    ("url", "token", "message"),
    [
        ("hf://datasets/me/gated", "", "me/gated: the dataset is gated.*HF_TOKEN"),
        ("hf://datasets/me/private", "", "me/private: there is no such dataset.*private, so set"),
        ("hf://datasets/me/absent", TOKEN, "me/absent: there is no such dataset.*gives no access"),
        (URL, "hf_wrong", "me/set: the Hub does not accept the token"),
        (URL, "hf_wr\x07ong", "me/set: the token for the Hub has invalid characters"),
        (f"{URL}@v9", "", "me/set@v9: the repository has no such branch, tag or commit"),
        (f"{URL}@{'0' * 40}", "", "me/set@0+: the repository has no such branch"),
        (f"{URL}/b.txt", "", r"me/set@\w+/b.txt: there is no such"),
        ("hf://me/set", "", "hf://me/set names a model.*write hf://datasets/me/set"),
        ("hf://buckets/me/set", "", "hf://buckets/me names a storage bucket"),
        ("hf://datasets/set", "", "must have the form hf://datasets/OWNER/NAME"),
        (f"{URL}@", "", "must have the form"),
        ("hf://me:hf_wrong@datasets/me/set", "", "must have the form"),
    ],
)
def test_a_refusal_names_the_url_and_the_cause(hub, monkeypatch, url, token, message):
    for name in ("set", "gated", "private"):
        hub.push(f"me/{name}", {"a.txt": "text", "a.bin": b"x"})
    hub.gated, hub.private = {"me/gated"}, {"me/private"}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(SetupError, match=message) as error:
        opened(url)
    assert "hf_" not in str(error.value)


def test_the_token_file_opens_a_gated_dataset(hub, monkeypatch):
    hub.push("me/set", {"a.bin": b"x"})
    hub.gated.add("me/set")
    monkeypatch.delenv("HF_TOKEN")
    write(Path(constants.HF_TOKEN_PATH), f"{TOKEN}\n")
    assert stored("a.bin").whole.read() == b"x"


def test_a_hub_that_cannot_be_used_is_refused_without_a_request(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=f"{URL}: HF_HUB_OFFLINE"):
        opened(URL)
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", None)
    with pytest.raises(SetupError, match=f"{URL}: .* needs huggingface_hub.*install.*hub"):
        opened(URL)
    assert not hub.requests


@pytest.mark.slow
def test_an_endpoint_that_has_never_answered_is_not_waited_for(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(SetupError, match=f"{URL}: the Hub cannot be reached"):
        opened(URL)
