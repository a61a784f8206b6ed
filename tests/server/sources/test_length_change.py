"""Tests that a pass over packed rows holds each token once, although sequence_length changes."""

import json
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire
from support.corpora import numbered, write_megatron, write_tokenizer
from support.harness import Server, digests
from support.in_process import configure

DOCUMENTS = numbered([1 + n * n % 37 for n in range(120)])
OTHERS = numbered([9] * 300, first=5000)
TOKENS = Counter(token for each in DOCUMENTS for token in each)
FOLLOWING = {
    a: b for each in DOCUMENTS + OTHERS for a, b in zip(each, [*each[1:], -100], strict=True)
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("lengths")
    write_megatron(root / "a.bin", DOCUMENTS), write_megatron(root / "b.bin", OTHERS)
    keys = {
        "packing": "concatenate",
        "sequence_length": 16,
        "tokenizer": str(write_tokenizer(root / "t")),
    }
    with Server(
        configure(root, a={"path": "a.bin", **keys}, b={"path": "b.bin", **keys})
    ) as server:
        yield server
    assert "Traceback" not in server.log


def tokens_in(batches):
    """Count the tokens, and check that each has its own target and position."""
    counts = Counter()
    for batch in batches:
        for tokens, targets, segments, places in zip(*batch.values(), strict=True):
            real = segments > 0
            assert targets[real].tolist() == [FOLLOWING[token] for token in tokens[real]]
            assert places[real].tolist() == [
                (segments[:n] == s).sum() for n, s in enumerate(segments[real])
            ]
            counts.update(tokens[real].tolist())
    return counts


def length(number, **more):
    return {"options": {"sequence_length": number, **more}}


@pytest.mark.slow
@settings(max_examples=20)
@given(
    packing=st.sampled_from(["concatenate", "whole"]),
    shuffle=st.booleans(),
    epoch=st.integers(0, 2),
    changes=st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from([4, 8, 32, 64])), min_size=1, max_size=3
    ),
)
def test_each_token_comes_once_through_any_changes(served, packing, shuffle, epoch, changes):
    loader = served.loader("a", batch_size=3, shuffle=shuffle, **length(16, packing=packing))
    loader.set_epoch(epoch)
    seen = Counter()
    for steps, number in changes:
        seen += tokens_in(islice(loader, steps))
        loader = loader.replace(**length(number, packing=packing))
    assert seen + tokens_in(loader) == TOKENS
    assert tokens_in(loader) == TOKENS


def test_the_rest_of_the_pass_resumes_on_other_ranks_and_the_next_pass_is_a_plain_one(served):
    loader = served.loader("a", batch_size=4)
    seen = tokens_in(islice(loader, 5))
    longer = served.loader("a", batch_size=2, **length(48))
    with pytest.raises(batchwire.ResumeError, match="strict=False"):
        longer.load_state_dict(loader.state_dict())
    longer.load_state_dict(loader.state_dict(), strict=False)
    seen += tokens_in(islice(longer, 3))
    state = json.loads(json.dumps(longer.state_dict()))
    for rank in range(3):
        resumed = served.loader("a", batch_size=2, rank=rank, world_size=3, **length(48))
        resumed.load_state_dict(state)
        seen += tokens_in(resumed)
    assert seen == TOKENS
    plain = served.loader("a", batch_size=2, **length(48))
    plain.set_epoch(1)
    assert digests(longer) == digests(plain)


def test_a_checkpoint_without_the_row_length_uses_its_option(served):
    loader = served.loader("a", **length(8))
    seen, state = tokens_in(islice(loader, 5)), loader.state_dict()
    del state["row_length"], state["carried"]
    longer = served.loader("a", **length(32))
    longer.load_state_dict(state | {"version": 2}, strict=False)
    assert seen + tokens_in(longer) == TOKENS


def test_epochs_of_some_steps_go_on_through_the_pass(served):
    loader = served.loader("a", batch_size=1, steps_per_epoch=7)
    seen = tokens_in(islice(loader.forever(), 10))
    longer = loader.replace(**length(32))
    rows = -(-(len(loader.dataset) - 10) // 2)
    assert seen + tokens_in(islice(longer.forever(), rows)) == TOKENS


def test_an_uneven_length_is_refused_until_the_pass_ends(served):
    loader = served.loader("a")
    next(iter(loader))
    with pytest.raises(
        batchwire.ResumeError, match=f"from 16 to 24 .* {len(loader.dataset) - 8} rows"
    ):
        loader.replace(**length(24))
    list(loader)
    assert tokens_in(loader.replace(**length(24))) == TOKENS


def test_each_member_of_a_mix_finishes_its_pass(served):
    loader = served.loader({"a": 1, "b": 1}, batch_size=2)
    seen, left = tokens_in(islice(loader, 11)), len(loader.dataset.members["a"]) - 11
    longer = loader.replace(**length(32))
    seen += tokens_in(islice(longer, 4))
    resumed = served.loader({"a": 1, "b": 1}, batch_size=2, **length(32))
    resumed.load_state_dict(json.loads(json.dumps(longer.state_dict())))
    seen += tokens_in(islice(resumed.forever(), -(-left // 2) - 4))
    assert max(seen.values()) == 1 and {token for token in seen if token < 5000} == set(TOKENS)
