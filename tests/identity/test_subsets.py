import shutil

import pytest

import batchwire
from harness import digests, noise, save, write_images
from writers import write


def keys(server, dataset, part, **arguments):
    loader = server.loader(dataset, subset=part, subset_by="key", fields=["key"], **arguments)
    found = [key for batch in loader for key in batch["key"]]
    assert len(found) == len(loader.dataset)
    return found


def test_growth_moves_no_sample_between_subsets_by_key(serve, tmp_path):
    server = serve(write_images(tmp_path / "d", {"a": 30, "b": 33}))
    train, val = keys(server, "d", (0, 0.7)), keys(server, "d", (0.7, 1))
    assert len({*train, *val}) == len(train) + len(val) == 63
    # Checkpoints rely on the hash.
    assert sorted(val)[:4] == ["a/0004.png", "a/0005.png", "a/0008.png", "a/0012.png"]
    assert set(keys(server, "d", (0.7, 1), seed=5, weights="balanced", repeats=2)) <= set(val)
    assert set(keys(server, "d", (0.7, 1), subset_seed=1)) != set(val)
    save(noise(12, 16), tmp_path / "d/a/00.png")
    server.reload()
    for part, before in (((0, 0.7), train), ((0.7, 1), val)):
        assert set(keys(server, "d", part)) - {"a/00.png"} == set(before)


def test_a_list_of_absolute_paths_keeps_its_subsets_when_it_moves(serve, tmp_path):
    def write_list(root):
        paths = sorted(tmp_path.glob(f"{root}/a/*"))
        return write(tmp_path / f"{root}.txt", "".join(f"{path} 0\n" for path in paths))

    shutil.copytree(write_images(tmp_path / "here", {"a": 30}), tmp_path / "there")
    server = serve(write_list("here"), write_list("there"))
    here, there = (server.loader(n, subset=0.5, subset_by="key") for n in ("here", "there"))
    there.load_state_dict(here.state_dict())
    assert digests(here) == digests(there)


def test_a_subset_must_say_how_it_is_picked_and_a_checkpoint_holds_that(server):
    with pytest.raises(ValueError, match=r'needs subset_by.*"key".*"position"'):
        server.loader("pets", subset=0.7)
    state = server.loader("pets", subset=0.7, subset_by="key").state_dict()
    with pytest.raises(batchwire.ResumeError, match="subset_by"):
        server.loader("pets", subset=0.7, subset_by="position").load_state_dict(state)
