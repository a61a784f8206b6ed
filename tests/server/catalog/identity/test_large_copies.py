"""Tests that copies of a split larger than 1 GiB are still told apart.

The content digest reads only parts of such a split, so the files' modification times are compared
as well.
"""

import os
from itertools import islice

import numpy as np
import pytest

import batchwire
from batchwire_server.catalog.identity.content_digest import WHOLE_UP_TO
from support.harness import Server, wait_until
from support.rank_processes import Rank
from support.writers import configure, write

pytestmark = pytest.mark.slow

FILES, EDITED = 40, "train_00.bin"
FIRST_ROWS = {"indices": list(range(100, 300)), "shuffle": False, "batch_size": 2}


def write_copy(root):
    """Write sparse files of zeros, with the same modification time in every copy (`rsync -a`)."""
    for number in range(FILES):
        path = write(root / f"tokens/train_{number:02}.bin", "")
        os.truncate(path, 2 * (WHOLE_UP_TO // 64))
        os.utime(path, (1e9, 1e9))
    return configure(root, t={"path": "tokens", "format": "tokens", "dtype": "uint16"})


def edit(root, token=7):
    """Overwrite a few rows that the content digest does not read.

    With `token=0` the bytes stay the same, and only the modification time changes.
    """
    with open(root / "tokens" / EDITED, "r+b") as file:
        file.seek(250_000)
        file.write(np.full(4096, token, "u2").tobytes())


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    roots = {name: tmp_path_factory.mktemp(name) for name in ("original", "touched", "edited")}
    configs = {name: write_copy(root) for name, root in roots.items()}
    edit(roots["touched"], 0)
    edit(roots["edited"])
    # With one CPU a server starts no helper processes, whose imports would count as bytes read.
    one_cpu = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]
    with (
        Server(configs["original"]) as original,
        Server(configs["touched"], prefix=one_cpu) as touched,
        Server(configs["edited"]) as edited,
    ):
        assert len({each.loader("t").dataset.content_digest for each in (original, edited)}) == 1
        yield original, touched, edited


def largest_token(batches):
    return max(int(batch["input"].max()) for batch in batches)


def bytes_read(server):
    with open(f"/proc/{server.process.pid}/io") as file:
        return int(file.readline().split()[1])


def test_a_job_never_reads_from_two_copies_whose_bytes_differ(replicas, caplog):
    original, _, edited = replicas
    assert [largest_token(s.loader("t", **FIRST_ROWS)) for s in (original, edited)] == [0, 7]
    before = [each.stats().batches_sent for each in (original, edited)]
    loader = batchwire.Loader(f"{original.url},{edited.url}", **FIRST_ROWS)
    wait_until(lambda: list(loader) and f"{EDITED} differs" in caplog.text)
    list(loader)
    assert sum(s.stats().batches_sent > n for s, n in zip(replicas[::2], before, strict=True)) == 1


def test_a_copy_with_other_times_is_used_once_only_those_files_have_been_hashed(replicas):
    original, touched, _ = replicas
    read = bytes_read(touched)
    before = [each.stats().batches_sent for each in (original, touched)]
    batches = batchwire.Loader(f"{original.url},{touched.url}", **FIRST_ROWS).forever()

    def both_have_sent():
        assert largest_token(islice(batches, 20)) == 0
        return all(s.stats().batches_sent > n for s, n in zip(replicas, before, strict=False))

    wait_until(both_have_sent, 30)
    one_file = WHOLE_UP_TO // 32
    assert one_file <= bytes_read(touched) - read < 2 * one_file


def test_a_rank_that_reaches_only_another_copy_than_its_launchs_gets_an_error(replicas):
    original, _, edited = replicas
    ranks = [Rank({"RANK": number, "WORLD_SIZE": 3}) for number in range(3)]
    urls = f"{original.url},{edited.url}", original.url, edited.url
    first, *answers = (
        rank.read(url, **FIRST_ROWS, shard=True) for rank, url in zip(ranks, urls, strict=True)
    )
    for rank in ranks:
        rank.end()
    assert isinstance(first, list)
    assert sorted(map(type, answers), key=str) == [list, str]
    assert "DataError" in str(answers)


@pytest.mark.parametrize("dataset", ["t", {"t": 1}])
def test_a_checkpoint_is_refused_on_files_that_were_written_to_since(replicas, dataset):
    original, _, edited = replicas
    state = original.loader(dataset).state_dict()
    with pytest.raises(batchwire.ResumeError, match="written to since"):
        edited.loader(dataset).load_state_dict(state)
    edited.loader(dataset).load_state_dict(state, strict=False)

    sent = edited.stats().batches_sent
    resumed = batchwire.Loader(f"{edited.url},{original.url}", dataset, batch_size=8)
    resumed.load_state_dict(state)
    assert len(list(islice(resumed, 30))) == 30
    assert edited.stats().batches_sent == sent


def test_a_running_job_does_not_go_over_to_an_edit_at_a_restart(serve, replicas, tmp_path):
    server = serve(config := write_copy(tmp_path))
    loader = server.loader("t", **FIRST_ROWS)
    assert largest_token(loader) == 0
    server.stop()
    edit(tmp_path)
    serve(config, listen=server.url)
    loader.close()
    with pytest.raises(batchwire.DataError, match="other modification times"):
        list(loader)


def test_a_checkpoint_resumes_on_a_fresh_copy_of_all_files(serve, replicas, tmp_path):
    config = write_copy(tmp_path)
    for path in (tmp_path / "tokens").iterdir():
        path.touch()
    loader = serve(config).loader("t", **FIRST_ROWS)
    loader.load_state_dict(replicas[0].loader("t", **FIRST_ROWS).state_dict())
    assert largest_token(loader) == 0
