"""PadToLongest and bucket_by, on sequences that a container holds."""

import numpy as np
import pyarrow
import pytest

import batchwire
from batchwire import transforms as T
from harness import Server, digests, joined
from writers import write_parquet

LENGTHS = [1 + n * 37 % 60 for n in range(120)]
IDS = [list(range(1, length + 1)) for length in LENGTHS]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("sequences")
    columns = {
        "labels": pyarrow.array([each[::2] for each in IDS], pyarrow.list_(pyarrow.uint16())),
        "input_ids": IDS,
        "frames": [[[0.5, 1.5]] * length for length in LENGTHS],
        "size": [100 - length for length in LENGTHS],
        "weight": [0.5] * len(IDS),
        "note": ["x" * length for length in LENGTHS],
    }
    write_parquet(root / "chats.parquet", columns)
    own = {"input_ids": IDS, "attention_mask": [[0, *[1] * (length - 1)] for length in LENGTHS]}
    write_parquet(root / "masked.parquet", own)
    with Server(root / "chats.parquet", root / "masked.parquet") as server:
        yield server
    assert "Traceback" not in server.log


def first_batch(server, step, dataset="chats", **arguments):
    settings = {"batch_size": 3, "shuffle": False, "timeout": 20, **arguments}
    return server.loader(dataset, transforms=[step], **settings).batch(0)


def test_sequences_are_padded_each_to_its_own_longest_and_the_rest_is_left(served):
    batch = first_batch(served, T.PadToLongest({"input_ids": 9}))
    assert batch["input_ids"].tolist() == [each + [9] * (38 - len(each)) for each in IDS[:3]]
    assert batch["attention_mask"].tolist() == [[1] * n + [0] * (38 - n) for n in LENGTHS[:3]]
    assert batch["labels"].tolist() == [(each[::2] + [-100] * 19)[:19] for each in IDS[:3]]
    assert batch["frames"].shape == (3, 38, 2)
    assert batch["frames"].sum((1, 2)).tolist() == [2 * length for length in LENGTHS[:3]]
    assert batch["size"].tolist() == [99, 62, 85] and batch["note"][0] == "x"


def test_padding_may_go_on_the_left_and_up_to_a_multiple(served):
    step = T.PadToLongest(multiple=8, side="left")
    batch = first_batch(served, step, fields=["attention_mask", "input_ids", "index"])
    assert batch["input_ids"].tolist() == [[0] * (40 - len(each)) + each for each in IDS[:3]]
    np.testing.assert_equal(batch["attention_mask"], batch["input_ids"] > 0)


def test_the_datas_own_mask_is_kept(served):
    batch = first_batch(served, T.PadToLongest(), "masked")
    np.testing.assert_equal(batch["attention_mask"], batch["input_ids"] > 1)


@pytest.mark.parametrize(
    ("fill", "cause"), [({"input_id": 1}, "input_ids"), ({"labels": 0.5}, "holds whole numbers")]
)
def test_a_fill_that_cannot_work_is_refused(served, fill, cause):
    with pytest.raises(batchwire.RequestError, match=cause):
        first_batch(served, T.PadToLongest(fill))


@pytest.mark.parametrize("by", ["length", "input_ids", "size", "note"])
def test_buckets_hold_similar_lengths_and_every_sample_once(served, by):
    batches = list(served.loader("chats", batch_size=4, fields=["index"], bucket_by=by))
    assert sorted(joined(batches)) == list(range(120))
    assert max(np.ptp(np.take(LENGTHS, each["index"])) for each in batches) == 1


def test_a_bucketed_run_resumes_only_on_the_same_lengths(served):
    def loader(by):
        return served.loader("chats", batch_size=4, transforms=[T.PadToLongest()], bucket_by=by)

    batches = iter(first := loader("input_ids"))
    next(batches)
    state, resumed = first.state_dict(), loader("input_ids")
    resumed.load_state_dict(state)
    assert digests(resumed) == digests(batches)
    with pytest.raises(batchwire.ResumeError, match="bucket_by"):
        loader("size").load_state_dict(state)


@pytest.mark.parametrize(("by", "cause"), [("ids", "unknown field"), ("weight", "whole number")])
def test_a_field_that_gives_no_lengths_is_refused(served, by, cause):
    with pytest.raises(batchwire.RequestError, match=cause):
        served.loader("chats", bucket_by=by).batch(0)
