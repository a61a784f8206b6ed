"""Tests that a large folder is not listed again, and that an edit is noticed all the same."""

import os
import re
import threading
import time
from itertools import islice

import numpy as np
import pytest

import batchwire
from batchwire_server.storage import folder_stamps
from batchwire_server.storage.saved_listings import MIN_FILES
from support.harness import REPOSITORY, free_port, save
from support.writers import write

COUNT = MIN_FILES + 2


def paint(path, level):
    """Write a grey image in place. Its size and modification time do not depend on `level`."""
    os.utime(save(np.full((1, 1, 3), level, np.uint8), path), (1e9, 1e9))
    return path


class Folder:
    """A large folder of classes, whose first sample is `a/0.bmp`, and the servers on it."""

    def __init__(self, parent, serve):
        self.root, self.state, self._serve = parent / "d", parent / "state", serve
        self.held, self._server = parent / "d.held", None
        self.first = paint(self.root / "a/0.bmp", 10)
        original = paint(self.root / "b/0.bmp", 99)
        for number in range(1, COUNT - 1):
            os.link(original, self.root / f"b/{number}.bmp")

    def settle(self):
        """Wait until the folders are old enough for their listings to be saved."""
        if self.root.stat().st_dev not in folder_stamps.reliable_devices():
            pytest.skip("this file system's folders are listed at each start")
        time.sleep(folder_stamps.SETTLED_SECONDS)

    def stop(self):
        """Kill the server, which has no workers, because a clean stop waits for its trainers."""
        if self._server:
            self._server.process.kill()
            self._server.process.wait()

    def serve(self, *arguments, path=None, **options):
        """Start a server in the place of the previous one."""
        self.stop()
        watching = {
            "PYTHONPATH": str(REPOSITORY / "tests/support/listing"),
            "LISTED": str(self.root),
        }
        arguments = (path or self.root, "--state", self.state, *arguments)
        self._server = self._serve(*arguments, workers=0, env=os.environ | watching, **options)
        return self._server

    def listed_by(self, server, since=0):
        found = re.findall(r"lists (\S+)", server.log[since:])
        return sorted(os.path.relpath(each, self.root) for each in found)


@pytest.fixture
def folder(tmp_path, serve):
    made = Folder(tmp_path, serve)
    yield made
    made.stop()


def in_order(server, **arguments):
    return server.loader("d", shuffle=False, **arguments)


def first_level(server):
    return in_order(server).batch(0)["image"][0, 0, 0, 0]


@pytest.mark.slow
def test_a_later_start_or_reload_lists_only_the_folders_that_changed(folder, tmp_path):
    (folder.root / "c").symlink_to(tmp_path / "mounted")
    folder.settle()
    server = folder.serve()
    before = in_order(server).dataset
    assert folder.listed_by(server) == [".", "a", "b"]
    server = folder.serve()
    after = in_order(server).dataset
    assert (after.fingerprint, after.content_digest) == (before.fingerprint, before.content_digest)
    assert folder.listed_by(server) == []

    paint(folder.first, 20)
    server.reload()
    assert first_level(server) == 20
    assert folder.listed_by(server) == []

    paint(folder.root / "a/1.bmp", 30)
    paint(tmp_path / "mounted/0.bmp", 40)  # The link now leads to a folder, so it is a class.
    server.reload()
    dataset = in_order(server).dataset
    assert (len(dataset), dataset.classes) == (COUNT + 2, ["a", "b", "c"])
    assert folder.listed_by(server) == [".", "a", "c"]


def test_an_edit_while_the_server_was_down_reaches_new_jobs_and_stops_a_resume(folder):
    server = folder.serve()
    loader = in_order(server)
    state, old_digest = loader.state_dict(), loader.dataset.content_digest
    folder.stop()
    paint(folder.first, 20)
    folder.held.touch()
    server = folder.serve()  # It is ready, although it cannot have looked up any file.
    threading.Timer(0.3, folder.held.unlink).start()
    with pytest.raises(batchwire.ResumeError):
        in_order(server).load_state_dict(state)
    assert first_level(server) == 20
    assert in_order(server).dataset.content_digest != old_digest
    assert "indexing it again" in server.log


def test_a_small_dataset_saves_no_listing(serve, data, tmp_path):
    serve(data / "three", "--state", tmp_path, workers=0)
    assert list(tmp_path.glob("cache/digest.*")) and not list(tmp_path.glob("cache/listings.*"))


def test_a_folder_that_has_just_changed_has_no_stamp(tmp_path):
    assert folder_stamps.stamp_of(folder_stamps.folder_status(str(tmp_path))) == ""


@pytest.mark.slow
def test_a_running_job_goes_on_during_the_check_but_never_gets_an_edited_file(folder):
    address = f"127.0.0.1:{free_port()}"
    server = folder.serve(listen=address)
    loader = in_order(server, prefetch=1)
    assert loader.batch(1)["image"].max() == 99
    folder.stop()
    paint(folder.first, 20)
    folder.held.touch()
    folder.serve(listen=address)
    assert loader.batch(500)["image"].max() == 99
    folder.held.unlink()
    with pytest.raises(batchwire.DataError):
        loader.batch(0)


@pytest.mark.slow
def test_a_checkpoint_resumes_on_its_snapshot_after_files_were_added(folder):
    server = folder.serve()
    loader = in_order(server, fields=["key"])
    state, expected = loader.state_dict(), list(loader.batch(0)["key"])
    folder.stop()
    paint(folder.root / "a/1.bmp", 30)
    server = folder.serve()
    resumed = in_order(server, fields=["key"])
    resumed.load_state_dict(state)
    assert [list(each["key"]) for each in islice(resumed, 1)] == [expected]
    assert len(in_order(server).dataset) == COUNT + 1


@pytest.mark.slow
def test_a_file_that_a_manifest_names_was_removed_while_the_server_was_down(folder, tmp_path):
    rows = "".join(f"d/b/{number}.bmp,cat\n" for number in range(COUNT - 1))
    manifest = write(tmp_path / "d.csv", f"image,label\nd/a/0.bmp,dog\n{rows}")
    folder.serve(path=manifest).stop()
    folder.first.unlink()
    server = folder.serve(path=manifest)
    with pytest.raises(batchwire.RequestError, match=r"d is not served: .*a/0\.bmp"):
        len(in_order(server))
    paint(folder.first, 20)
    server.reload()
    assert first_level(server) == 20


@pytest.mark.slow
def test_a_reload_during_the_check_lets_no_job_begin_on_the_saved_versions(folder):
    folder.serve(path=f"--root={folder.root}").stop()
    paint(folder.first, 20)
    folder.held.touch()
    server = folder.serve(path=f"--root={folder.root}")
    server.reload()
    threading.Timer(0.3, folder.held.unlink).start()
    assert first_level(server) == 20


@pytest.mark.slow
def test_rebuild_and_a_damaged_entry_use_no_saved_listing(folder):
    folder.settle()
    folder.serve().stop()
    paint(folder.first, 20)
    server = folder.serve("--rebuild")
    assert folder.listed_by(server) == [".", "a", "b"]
    assert first_level(server) == 20 and "indexing it again" not in server.log
    (entry,) = folder.state.glob("cache/listings.*")
    entry.write_bytes(entry.read_bytes().replace(b"5000.bmp", b"500x.bmp"))
    server = folder.serve()
    assert len(in_order(server).dataset) == COUNT
    assert "is damaged" in server.log
