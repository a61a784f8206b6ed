"""Tests that several named datasets open side by side, and what a failure of one does."""

import os
import threading

import pytest

import batchwire
from support.harness import REPOSITORY, refusal, write_images
from support.writers import write


class Paths:
    """The datasets `slow` and `good`. The first cannot open until `gate` is removed."""

    def __init__(self, root):
        write(root / "slow/batches.meta.txt", "cat")
        self.batch = write(root / "slow/data_batch_1.bin", bytes(3073))
        self.gate = write(root / "slow/.closed", ".txt")
        self.both = root / "slow", write_images(root / "good", {"a": 9})
        self.environment = os.environ | {
            "PYTHONPATH": str(REPOSITORY / "tests/support/watching"),
            "WATCHED": str(root / "slow"),
        }


@pytest.fixture
def paths(tmp_path):
    return Paths(tmp_path)


def problems(server):
    return {each.name: each.problem for each in batchwire.datasets(server.url)}


@pytest.mark.slow
def test_a_dataset_is_served_while_another_is_indexing_and_its_trainers_wait(serve, paths):
    server = serve(*paths.both, env=paths.environment, workers=0, wait="for any")
    with server.loader("good") as loader:
        assert len(list(loader)) == 2
    assert problems(server) == {"good": "", "slow": "indexing"}
    threading.Timer(0.2, paths.gate.unlink).start()
    with server.loader("slow") as loader:
        assert loader.dataset.classes == ["cat"]
    assert list(problems(server).items()) == [("slow", ""), ("good", "")]


def test_a_typo_ends_the_start_without_waiting_for_a_slow_dataset(paths, tmp_path):
    assert "typo" in refusal(*paths.both, tmp_path / "typo", env=paths.environment)


@pytest.mark.slow
def test_a_late_failure_leaves_the_others_served_and_a_failed_reload_changes_nothing(serve, paths):
    write(paths.batch, bytes(3000))
    server = serve(*paths.both, env=paths.environment, workers=0, wait="for any")
    moved = paths.both[1].rename(paths.both[1].with_name("moved"))
    server.reload()  # This fails, and must not end the opening of `slow`.
    moved.rename(paths.both[1])
    paths.gate.unlink()
    with pytest.raises(batchwire.RequestError, match=r"slow is not served: .*cut short"):
        len(server.loader("slow"))
    write_images(paths.both[1], {"b": 1})
    server.reload()
    assert server.log.count("not reloaded") == 2
    assert len(server.loader("good").dataset) == 9
    write(paths.batch, bytes(3073))
    server.reload()
    assert (len(server.loader("good").dataset), len(server.loader("slow").dataset)) == (10, 1)
