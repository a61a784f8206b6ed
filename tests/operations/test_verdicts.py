"""Each verdict from made-up records, and the figures behind them from a real server."""

from types import SimpleNamespace

import pytest

from batchwire import _stats
from batchwire import transforms as T
from batchwire._transport.call import Delivery
from batchwire.v1 import batchwire_pb2 as pb
from batchwire.v1.batchwire_pb2_grpc import BatchwireStub


@pytest.fixture
def judge(monkeypatch):
    """Records batches that come a second apart, and gives the statistics."""
    recorder, clock = _stats.Recorder(), iter(range(10**6))
    monkeypatch.setattr(_stats, "time", SimpleNamespace(perf_counter=lambda: next(clock)))

    def record(batches, waited=0, starved=0, tail=0, **stages):
        times = [pb.StageTime(name=name, wall_seconds=wall) for name, wall in stages.items()]
        header = pb.BatchHeader(count=8, starved_seconds=starved, stages=times)
        for _ in range(batches):
            recorder.record(Delivery({}, header, tail, None), waited)
        return recorder.stats()

    return record


@pytest.mark.parametrize(
    ("seconds", "verdict", "advice"),
    [
        ({"waited": 0.04, "starved": 0.04, "read": 1}, "trainer", "keeps up"),
        ({"waited": 0.06, "starved": 0.06, "decode": 1}, "server CPU", "cores"),
        (
            {"waited": 0.8, "starved": 0.5, "read": 0.6, "decode": 0.4, "queue": 9},
            "storage",
            "disk",
        ),
        ({"waited": 0.8, "starved": 0.5, "read": 0.4, "decode": 0.6}, "server CPU", "cores"),
        ({"waited": 0.8, "starved": 0.3, "read": 1}, "network", "bandwidth"),
        ({"waited": 0.8, "starved": 0.3, "tail": 0.5}, "trainer", "device="),
    ],
)
def test_the_verdict_names_what_the_trainer_waited_for(judge, seconds, verdict, advice):
    stats = judge(15, **seconds)
    assert (stats.batches, stats.verdict) == (15, verdict)
    assert stats.waiting == pytest.approx(seconds["waited"])
    assert verdict in str(stats)
    assert advice in str(stats)


def test_the_first_batch_decides_nothing_and_old_ones_are_forgotten(judge):
    assert judge(1, waited=50).verdict == "unknown"
    assert judge(1000, waited=0.9).verdict == "network"
    assert judge(200).verdict == "trainer"


def test_a_loader_hears_of_every_stage(server):
    with server.loader("pets", transforms=[T.Resize(9, "bicubic"), T.Pad(4)]) as loader:
        list(loader)
    stats = loader.stats()
    assert set(stats.stage_seconds) == {"queue", "batch", "read", "decode", "Resize", "Pad"}
    assert stats.verdict != "unknown"


def test_slow_storage_shows_as_reading_and_as_a_server_with_nothing_to_send(sabotaged, data):
    server = sabotaged(data / "pets")
    (server.orders / "pets.300").touch()
    job = pb.StreamBatchesRequest(job=pb.Job(selection=pb.Selection(dataset="pets")))
    batch = pb.StreamBatchesRequest(batch=pb.BatchRequest(count=1))
    with server.channel() as channel:
        _opened, answer = BatchwireStub(channel).StreamBatches(iter([job, batch]))
    read = next(stage for stage in answer.header.stages if stage.name == "read")
    assert answer.header.starved_seconds >= read.wall_seconds >= 0.3 > 2 * read.cpu_seconds
