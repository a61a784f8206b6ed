"""Jobs with shuffle="blocks", through real servers."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire
from batchwire import transforms as T
from support.harness import digests, joined
from support.sharded import COUNTS, KINDS, meta, shard_of

TOTAL = sum(COUNTS)
BLOCKS = {"shuffle": "blocks", "shuffle_window": 30, "seed": 3}


def rows(loader):
    return {
        int(number): tuple(str(batch[name][row]) for name in sorted(batch))
        for batch in loader
        for row, number in enumerate(batch["id"])
    }


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_has_the_samples_of_its_full_index_in_one_order(near, far, kind):
    fields = ["id", "text", "json", "key", "index"]
    expected = rows(near.loader(kind, fields=fields, shuffle=False))
    here, there = (list(each.loader(kind, fields=fields, **BLOCKS)) for each in (near, far))
    assert rows(here) == expected
    assert digests(here) == digests(there)
    assert joined(here, "id") == joined(near.loader("tar", **BLOCKS), "id")
    assert sorted(joined(here, "id")) == list(range(TOTAL))


def test_a_pass_reads_a_few_shards_at_a_time_and_each_pass_others(near):
    loader, groups = near.loader("tar", **BLOCKS), []
    for _ in range(2):
        shards = shard_of(joined(loader, "id"))
        spans = {n: np.flatnonzero(shards == n)[[0, -1]] for n in set(shards.tolist())}
        open_at = [{n for n, (a, b) in spans.items() if a <= at <= b} for at in range(TOTAL)]
        assert max(map(len, open_at)) == 4  # Eleven shards make three windows.
        groups.append(open_at[15])
    assert groups[0] != groups[1]


@pytest.mark.slow
@settings(max_examples=12)
@given(
    kind=st.sampled_from(["tgz", "parquet", "mds"]),
    ranks=st.integers(1, 3),
    size=st.integers(1, 12),
    window=st.integers(1, 120),
    seed=st.integers(0, 2**64 - 1),
    step=st.integers(0, 40),
)
def test_ranks_replicas_and_a_resume_give_the_same_samples(
    near, far, kind, ranks, size, window, seed, step
):
    job = {"shuffle": "blocks", "shuffle_window": window, "seed": seed}
    order = joined(near.loader(kind, batch_size=TOTAL, **job), "id")
    assert sorted(order) == list(range(TOTAL))
    rank, both = seed % ranks, f"{near.url},{far.url}"
    job |= {"batch_size": size, "rank": rank, "world_size": ranks, "drop_last": True}
    steps = TOTAL // (size * ranks)
    starts = [(number * ranks + rank) * size for number in range(steps)]
    expected = [order[start : start + size] for start in starts]
    with near.loader(kind, **job) as first:
        before = list(itertools.islice(first, step := step % steps))
        state = first.state_dict()
    with batchwire.Loader(both, kind, transport="grpc", **job) as second:
        second.load_state_dict(state)
        assert [each["id"].tolist() for each in (*before, *second)] == expected


def test_a_checkpoint_holds_its_window_and_its_kind_of_shuffle(near):
    with near.loader("tar", **BLOCKS) as loader:
        next(iter(loader))
        state = loader.state_dict()
    assert state["sampling"] == {"shuffle_window": 30}
    assert near.loader("tar", shuffle="blocks").state_dict()["sampling"] == {
        "shuffle_window": TOTAL
    }
    for changed in ({"shuffle_window": 40}, {"shuffle": True, "shuffle_window": None}):
        other = near.loader("tar", **BLOCKS | changed)
        with pytest.raises(batchwire.ResumeError, match="'shuffle_window': 30"):
            other.load_state_dict(state)
        other.load_state_dict(state, strict=False)
        assert len(joined(other, "id")) == TOTAL - 8
    with pytest.raises(batchwire.ResumeError, match="shuffle_window"):
        near.loader("tar", **BLOCKS).load_state_dict(near.loader("tar", seed=3).state_dict())


def test_a_mix_reads_each_member_in_its_own_block_order_and_resumes(near, far):
    job = {**BLOCKS, "fields": ["id", "source"], "steps_per_epoch": 30}
    with far.loader({"tar": 3, "parquet": 1}, **job) as first:
        batches = list(itertools.islice(first, 11))
        state = first.state_dict()
    with near.loader({"tar": 3, "parquet": 1}, **job) as second:
        second.load_state_dict(state)
        batches += list(second)
    ids, sources = np.array(joined(batches, "id")), np.array(joined(batches, "source"))
    alone = near.loader("tar", **BLOCKS)
    order = joined(alone, "id") + joined(alone, "id")
    assert ids[sources == 0].tolist() == order[:180]
    assert ids[sources == 1].tolist() == order[:60]


PICKS = [
    {"where": "json.score > 0.45 and json.lang == 'en'"},
    {"where": "json.lang is None or id < 4 or index > 95", "limit": 20},
    {"where": "json.score < 0.75", "subset": (0.2, 0.8), "subset_by": "key"},
    {"subset": (0, 0.5), "subset_by": "position", "limit": 80},
    {"limit": 33},
]


@pytest.mark.parametrize(
    ("kind", "pick"), [*(("img2dataset", each) for each in PICKS), ("parquet", PICKS[1])], ids=str
)
def test_filters_and_subsets_choose_the_same_samples_as_with_a_full_index(near, far, kind, pick):
    with near.loader(kind, shuffle=False, **pick) as plain:
        expected = sorted(joined(plain, "id"))
    with far.loader(kind, **BLOCKS, **pick) as loader:
        assert sorted(joined(loader, "id")) == expected
        assert loader.dataset.column("id").tolist() == expected


def test_a_filter_on_the_tables_beside_the_shards_reads_only_the_first_shard(far):
    len(far.loader("img2dataset", **BLOCKS))
    far.store.requests.clear()
    loader = far.loader("img2dataset", where="json.score >= 0.8", **BLOCKS)
    assert len(loader.dataset) == sum(meta(n)["score"] >= 0.8 for n in range(TOTAL))
    assert {path for path, _ in far.store.requests if ".tar" in path} <= {
        "/data/img2dataset/00000.tar"
    }


def test_a_filter_that_keeps_nothing_or_names_no_column_says_so(near):
    for where, message in [
        ("json.score > 2", r"true for none of the 100 samples: in 00000.tar, .* from 0.0 to 0.6"),
        ("json.scor > 2", "none of the 100 samples has a value for 'json.scor'"),
        ("txt == 'a'", "Did you mean 'text'"),
    ]:
        with pytest.raises(batchwire.RequestError, match=message):
            len(near.loader("tar", where=where, **BLOCKS))


def test_subsets_by_position_stay_apart_when_only_one_is_read_by_blocks(near):
    by = {"subset_by": "position"}
    val = joined(near.loader("mds", subset=(0.8, 1), shuffle=False, **by), "id")
    train = joined(near.loader("mds", subset=(0, 0.8), **by, **BLOCKS), "id")
    assert sorted(train + val) == list(range(TOTAL))


def test_grouping_by_length_repeats_and_previews_work_on_blocks(far):
    grouped = joined(far.loader("tgz", bucket_by="text", **BLOCKS), "id")
    assert sorted(grouped) == list(range(TOTAL))
    order = joined(far.loader("tgz", **BLOCKS), "id")
    assert joined(far.loader("tgz", repeats=2, **BLOCKS), "id")[:32] == order[:16] * 2
    assert far.loader("tgz", **BLOCKS).preview()


def test_data_without_blocks_gets_a_full_shuffle(server):
    job = {"transforms": [T.Resize((8, 8))], "fields": ["index"], "seed": 1}
    by_blocks = server.loader("pets", "train", shuffle="blocks", **job)
    assert joined(by_blocks) == joined(server.loader("pets", "train", shuffle=True, **job))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shuffle": "block"}, 'True, False or "blocks"'),
        ({"shuffle_window": 10}, 'needs shuffle="blocks"'),
        ({"shuffle": "blocks", "shuffle_window": 0}, "shuffle_window"),
        ({"shuffle": "blocks", "weights": "balanced"}, "cannot go with weights"),
        ({"shuffle": "blocks", "indices": [1]}, "cannot go with indices"),
        ({"shuffle": "blocks", "batching": batchwire.SameValue("id")}, "cannot go with batching"),
    ],
)
def test_arguments_that_do_not_suit_blocks_are_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        batchwire.Loader("127.0.0.1:1", "any", batch_size=2, **arguments)
