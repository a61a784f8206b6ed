"""Tests mixes of several datasets against a real server."""

import json
import pickle
import shutil
import wave
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import batchwire
from batchwire import transforms as T
from support.harness import AUGMENT, Server, digest, digests, joined, server_command, write_images

SHARES = {"web": 0.7, "code": 0.2, "wiki": 0.1}
WHO = ["source", "index"]
CODE = """
import numpy as np
from batchwire_server import collate

@collate
def summed(samples):
    return {"value": np.cumsum([sample["value"] for sample in samples])}
"""
CONFIG = """
modules = ["mine"]
[datasets]
left.path = "left.npz"
right.path = "right.npz"
short = { format = "tokens", path = "short.bin", dtype = "uint16", sequence_length = 4 }
long = { format = "tokens", path = "long.bin", dtype = "uint16", sequence_length = 8 }
wide = { format = "tokens", path = "wide.bin", dtype = "uint32", sequence_length = 4 }
"""


def write_speech(folder, lengths):
    """Write WAV files, their transcripts and a manifest.

    This uses the standard library, because these tests also run where only the client is installed.
    """
    folder.mkdir()
    for number, length in enumerate(lengths):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(np.random.default_rng(length).bytes(2 * length))
        (folder / f"{number}.txt").write_text("a word\n")
    (folder / "train.csv").write_text("".join(f"{n}.wav,{n}.txt\n" for n in range(len(lengths))))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixes")
    write_images(root / "web", {"a": 12, "b": 11})
    write_images(root / "code", {"a": 3, "b": 4}, size=(20, 14), seed=100)
    write_images(root / "wiki", {"a": 5, "b": 5}, seed=200)
    write_images(root / "other", {"a": 2, "c": 2}, seed=300)
    write_images(root / "broken/train", {"a": 4, "b": 4}, seed=400)
    write_images(root / "broken/val", {"a": 1, "b": 1}, seed=500)
    bad = root / "broken/train/a/0001.png"
    bad.write_bytes(bad.read_bytes()[:60])
    np.arange(41, dtype="<u2").tofile(root / "short.bin")
    np.arange(1000, 1081, dtype="<u2").tofile(root / "long.bin")
    np.arange(41, dtype="<u4").tofile(root / "wide.bin")
    for number, name in enumerate(("left", "right")):
        np.savez(root / f"{name}.npz", value=np.arange(6) + 10 * number, source=np.full(6, 77))
    write_speech(root / "calls", range(2000, 6000, 1000))
    write_speech(root / "books", range(2500, 6500, 1000))
    (root / "mine.py").write_text(CODE)
    (root / "more.toml").write_text(CONFIG)
    return root


@pytest.fixture(scope="module")
def mixer(root):
    names = ["web", "code", "wiki", "other", "broken", "calls", "books", "more.toml"]
    with Server(*(root / name for name in names), "--memory", "256M", workers=1) as running:
        yield running
    assert "Traceback" not in running.log


def mix(server, shares=SHARES, **arguments):
    return server.loader(shares, **{"fields": WHO, "timeout": 10, **arguments})


def pairs(batches):
    batches = list(batches)
    return list(zip(joined(batches, "source"), joined(batches), strict=True))


def alone(server, name, count, **arguments):
    """Return the first `count` indices that a Loader of only this dataset gives."""
    loader = server.loader(name, fields=["index"], batch_size=count, steps_per_epoch=1, **arguments)
    return joined(loader)


def through_json(state):
    return json.loads(json.dumps(state, sort_keys=True))


def test_each_dataset_goes_through_its_own_passes_at_its_share(mixer):
    loader = mix(mixer, seed=5)
    assert (len(loader), len(loader.dataset), list(loader.dataset.members)) == (5, 40, [*SHARES])
    assert loader.dataset.classes == ["a", "b"]
    drawn = pairs(islice(loader.forever(), 50))
    for number, (name, share) in enumerate(SHARES.items()):
        own, size = [i for s, i in drawn if s == number], len(loader.dataset.members[name])
        assert own == alone(mixer, name, round(400 * share), seed=5)
        passes = [own[start : start + size] for start in range(0, len(own) - size + 1, size)]
        assert all(sorted(each) == list(range(size)) for each in passes)
        assert passes[0] != passes[1]
        turns = np.cumsum([0] + [source == number for source, _ in drawn])
        assert np.ptp(turns - share * np.arange(401)) < 2


@pytest.mark.parametrize(
    "arguments", [{"transforms": [T.Resize((9, 9)), T.ToFloat()]}, {"ragged": ["image"]}]
)
def test_each_sample_is_what_its_dataset_gives_alone(mixer, arguments):
    fields = ["image", "label", "key"]
    expected = [
        mixer.loader(name, fields=fields, shuffle=False, batch_size=64, **arguments).batch(0)
        for name in SHARES
    ]
    for batch in islice(mix(mixer, fields=[*WHO, *fields], **arguments).forever(), 10):
        assert list(batch) == [*WHO, *fields]
        for row, (source, index) in enumerate(pairs([batch])):
            for name in fields:
                assert np.array_equal(batch[name][row], expected[source][name][index])


def test_pictures_of_different_sizes_are_padded_across_datasets(mixer):
    fields, steps = ["image", "pixel_mask", "source"], [T.PadBatch()]
    batch = mix(mixer, {"web": 1, "code": 1}, fields=fields, transforms=steps).batch(0)
    assert (list(batch), batch["image"].shape) == (fields, (8, 20, 16, 3))
    assert batch["pixel_mask"].sum((1, 2)).tolist() == [12 * 16, 20 * 14] * 4


def test_source_comes_only_when_named(mixer):
    assert list(mix(mixer, fields=None, transforms=AUGMENT).batch(0)) == ["image", "label"]
    assert list(mix(mixer, fields=["source"], pad_last=True).batch(0)) == ["source", "is_real"]


def test_the_datas_own_source_is_never_taken_for_the_mixes(mixer):
    both = {"left": 1, "right": 1}
    with pytest.raises(batchwire.RequestError, match=r'"value", "source", "stored.source"'):
        mix(mixer, both, fields=["value", "source"]).batch(0)
    batch = mix(mixer, both, fields=["value", "source", "stored.source"]).batch(0)
    assert (batch["source"] == batch["value"] // 10).all()
    assert batch["stored.source"].tolist() == [77] * 8


@pytest.mark.slow
def test_a_collate_function_gets_the_samples_of_all_datasets(mixer):
    arguments = {"transforms": [T.Custom("summed")], "fields": ["value", "source"]}
    batch = mix(mixer, {"left": 1, "right": 1}, batch_size=4, shuffle=False, **arguments).batch(0)
    assert (batch["value"].tolist(), batch["source"].tolist()) == ([0, 10, 11, 22], [0, 1, 0, 1])


def test_datasets_with_equal_shares_get_draws_of_their_own(mixer):
    arguments = {"fields": ["image"], "batch_size": 20, "shuffle": False}
    plain, flipped = (
        mix(mixer, {"web": 1, "wiki": 1}, transforms=steps, **arguments).batch(0)["image"]
        for steps in ([], [T.RandomHorizontalFlip()])
    )
    is_flipped = (plain != flipped).any((1, 2, 3))
    assert is_flipped[0::2].tolist() != is_flipped[1::2].tolist()


def test_a_resume_on_other_ranks_gives_the_same_samples(mixer):
    check_resume(mixer, before=1, after=2, stop=7)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.integers(0, 11))
def test_any_ranks_and_a_resume_at_any_step_give_the_same_samples(mixer, before, after, stop):
    check_resume(mixer, before, after, stop)


def check_resume(mixer, before, after, stop):
    def ranks(world_size):
        shape = {"batch_size": 8 // world_size, "world_size": world_size}
        fields = [*WHO, "image"]
        return [
            mix(mixer, fields=fields, transforms=AUGMENT, rank=rank, **shape)
            for rank in range(world_size)
        ]

    def steps(loaders, count):
        for parts in islice(zip(*(each.forever() for each in loaders), strict=False), count):
            yield {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    first, second = ranks(before), ranks(after)
    got = digests(steps(first, stop))
    for loader in second:
        loader.load_state_dict(through_json(first[0].state_dict()))
    got += digests(steps(second, 12 - stop))
    whole = ranks(1)
    assert got == digests(steps(whole, 12))
    assert got[stop] == digest(whole[0].batch(stop % 5, epoch=stop // 5))


def test_new_shares_go_on_from_where_each_dataset_had_got_to_again_and_again(mixer):
    stages = [
        ("web", 2),
        (SHARES, 3),
        ({"wiki": 1, "web": 1}, 7),
        ({"wiki": 1, "web": 1}, 1),
        ({"code": 5, "web": 0, "wiki": 1}, 6),
        ({"web": 2, "code": 1}, 9),
    ]
    seen, state, previous = {name: [] for name in SHARES}, None, None
    for shares, steps in stages:
        is_mix = isinstance(shares, dict)
        loader = mix(mixer, shares, fields=WHO if is_mix else ["index"], batch_size=7)
        if state and shares != previous:
            with pytest.raises(batchwire.ResumeError, match=r"mix.*strict=False"):
                loader.load_state_dict(state)
        if state:
            loader.load_state_dict(state, strict=shares == previous)
        batches = list(islice(loader.forever(), steps))
        if is_mix:
            drawn = pairs(batches)
            for number, (name, weight) in enumerate(shares.items()):
                own = [index for source, index in drawn if source == number]
                assert abs(len(own) - len(drawn) * weight / sum(shares.values())) < 2
                seen[name] += own
        else:
            seen[shares] += joined(batches)
        state, previous = through_json(loader.state_dict()), shares
    for name, own in seen.items():
        assert own == alone(mixer, name, len(own))
    with pytest.raises(batchwire.RequestError, match="the mix was changed at"):
        loader.batch(0)
    with pytest.raises(batchwire.ResumeError, match=r"give the Loader \{'web': 1\}"):
        mixer.loader("web").load_state_dict(state, strict=False)


def test_a_state_names_the_dataset_that_differs_and_one_of_another_size_begins_a_pass(mixer):
    loader = mix(mixer, {"web": 1, "code": 1})
    next(iter(loader))
    smaller = mix(mixer, {"web": 1, "code": 1}, limit=10)
    with pytest.raises(batchwire.ResumeError, match="web's number of samples was 23 and is now 10"):
        smaller.load_state_dict(loader.state_dict())
    smaller.load_state_dict(loader.state_dict(), strict=False)
    drawn = pairs(islice(pickle.loads(pickle.dumps(smaller)).forever(), 2))
    assert [i for s, i in drawn if s == 0] == alone(mixer, "web", 18, limit=10)[10:]
    assert [i for s, i in drawn if s == 1] == alone(mixer, "code", 12)[4:]
    with pytest.raises(batchwire.ResumeError, match="not a Loader's state_dict"):
        smaller.load_state_dict({**loader.state_dict(), "mix": {"members": [{}]}})


def test_steps_per_epoch_cuts_the_same_run_and_one_dataset_keeps_its_state(mixer):
    short = mix(mixer, steps_per_epoch=3)
    assert len(short) == 3
    assert pairs(islice(short.forever(), 10)) == pairs(islice(mix(mixer).forever(), 10))
    assert "mix" not in mixer.loader("web").state_dict()


@pytest.mark.parametrize("subset_by", ["key", "position"])
def test_a_subset_is_taken_of_each_dataset(mixer, subset_by):
    chosen = {"subset": (0.3, 1), "subset_by": subset_by}
    drawn = pairs(mix(mixer, {"web": 1, "wiki": 1}, batch_size=60, steps_per_epoch=1, **chosen))
    for number, name in enumerate(["web", "wiki"]):
        assert [i for s, i in drawn if s == number] == alone(mixer, name, 30, **chosen)


def test_splits_and_options_may_be_given_by_dataset(mixer):
    loader = mix(mixer, {"web": 1, "broken": 1}, split={"broken": "val"})
    with pytest.raises(batchwire.RequestError, match="Pass shuffle=True or shuffle=False"):
        loader.batch(0)
    assert [len(each) for each in loader.dataset.members.values()] == [23, 2]
    options = {"sequence_length": 2, "long": {"stride": 10}}
    loader = mix(mixer, {"short": 1, "long": 1}, fields=["input"], options=options, shuffle=False)
    assert loader.batch(0)["input"][:4].tolist() == [[0, 1], [1000, 1001], [2, 3], [1010, 1011]]


@pytest.mark.parametrize(
    ("shares", "arguments", "message"),
    [
        (["web", "other"], {}, "web/train and other/train.*1 is 'b' in the first and 'c' in"),
        (["web", "short"], {}, "the first gives image, label, and the second input, target"),
        (["short", "long"], {}, r"'input' is uint16 \(4\).*uint16 \(8\).*one shape"),
        (["short", "wide"], {}, "Nothing says that numbers of these two types mean the same"),
        (["web", "wiki"], {"transforms": [T.Normalize()]}, "Normalize needs its mean and std"),
        (["web", "short"], {"fields": ["image"]}, "short/train: unknown field 'image'"),
        (["web", "wbe"], {}, "unknown dataset 'wbe'"),
    ],
)
def test_datasets_that_do_not_agree_are_refused(mixer, shares, arguments, message):
    with pytest.raises(batchwire.RequestError, match=message):
        mix(mixer, dict.fromkeys(shares, 1), **{"fields": None, **arguments}).batch(0)


@pytest.mark.slow
def test_a_collate_function_must_be_the_same_code_for_all(serve, root, tmp_path):
    for name, code in {"left": CODE, "right": CODE.replace("cumsum", "cumprod")}.items():
        (tmp_path / f"of_{name}.py").write_text(code)
        config = f'modules = ["of_{name}"]\ndatasets.{name}.path = "{root / name}.npz"\n'
        (tmp_path / f"{name}.toml").write_text(config)
    server = serve(tmp_path / "left.toml", tmp_path / "right.toml")
    loader = mix(server, {"left": 1, "right": 1}, fields=["value"], transforms=[T.Custom("summed")])
    with pytest.raises(batchwire.RequestError, match="different code for it"):
        loader.batch(0)


def test_other_classes_do_not_matter_where_no_label_is_read(mixer):
    loader = mix(mixer, {"web": 1, "other": 1}, fields=["image"])
    assert (loader.batch(0)["image"].shape, loader.dataset.classes) == ((8, 12, 16, 3), [])
    assert loader.preview().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("shares", "arguments", "message"),
    [
        ({}, {}, "1 to 128 datasets"),
        ({"web": -1}, {}, "the share of 'web' must be"),
        ({"web": "0.5"}, {}, "the share of 'web' must be"),
        ({"web": 0}, {}, "cannot all be 0"),
        ({"web": 1, "code": 1e-9}, {}, "'code' is 1e-09 of the mix"),
        (SHARES, {"split": {"wbe": "val"}}, "split: unknown dataset 'wbe'"),
        (SHARES, {"weights": [1, 2]}, "for each sample cannot go with a mix"),
        (SHARES, {"repeats": 2}, "repeats cannot go with a mix"),
        (SHARES, {"bucket_by": "length"}, "bucket_by cannot go with a mix"),
        ("web", {"replication": 0}, "replication must be"),
        ("web", {"replication": 2, "shard": False}, "leave out replication"),
    ],
)
def test_arguments_that_cannot_work_are_refused_at_once(shares, arguments, message):
    with pytest.raises(ValueError, match=message):
        batchwire.Loader("127.0.0.1:1", shares, batch_size=1, **arguments)


def test_a_bad_sample_is_named_with_its_dataset_and_replaced_from_it(mixer):
    shares, fields = {"web": 1, "broken": 1}, [*WHO, "image"]
    with pytest.raises(batchwire.DataError, match=r"broken/train: \S*a/0001.png"):
        mix(mixer, shares, fields=fields, batch_size=16).batch(0)
    batch = mix(mixer, shares, fields=fields, batch_size=16, on_error="replace").batch(0)
    assert batch["source"].tolist() == [0, 1] * 8
    assert batch["source"][~batch["is_real"]].tolist() == [1]
    assert (1, 1) not in pairs([batch])


def test_recordings_are_padded_and_sorted_across_datasets(mixer):
    arguments = {"transforms": [T.Spectrogram()], "fields": ["spectrogram", "index"]}
    own = [
        mixer.loader(name, batch_size=1, shuffle=False, **arguments) for name in ("calls", "books")
    ]
    expected = [[batch["spectrogram"][0] for batch in loader] for loader in own]
    arguments["fields"] = ["spectrogram", *WHO]
    batch = mix(mixer, {"calls": 1, "books": 1}, **arguments).batch(0)
    assert pairs([batch]) == [(source, index) for index in (3, 2, 1, 0) for source in (1, 0)]
    for padded, (source, index) in zip(batch["spectrogram"], pairs([batch]), strict=True):
        frames = expected[source][index].shape[-1]
        assert np.array_equal(padded[..., :frames], expected[source][index])


def test_sequences_are_padded_to_the_longest_of_all_datasets(mixer):
    arguments = {"transforms": [T.PadToLongest()], "fields": ["audio", "attention_mask"]}
    batch = mix(mixer, {"calls": 1, "books": 1}, shuffle=False, **arguments).batch(0)
    assert batch["audio"].shape == (8, 5500)
    assert batch["attention_mask"].sum(1).tolist() == list(range(2000, 6000, 500))


@pytest.mark.parametrize("dataset", ["web", pytest.param(SHARES, marks=pytest.mark.slow)])
def test_neighbouring_ranks_get_the_same_batches_under_replication(mixer, dataset, monkeypatch):
    def epoch(**arguments):
        return digests(mixer.loader(dataset, batch_size=2, transforms=AUGMENT, **arguments))

    expected = [epoch(rank=rank, world_size=2) for rank in (0, 0, 1, 1)]
    assert [epoch(rank=rank, world_size=4, replication=2) for rank in range(4)] == expected
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "6")
    assert epoch(replication=3) == expected[2]
    with pytest.raises(batchwire.RequestError, match="replication=4 does not divide"):
        epoch(replication=4)


@pytest.mark.slow
def test_a_token_must_cover_every_dataset_of_a_mix(serve, root, tmp_path):
    server_command("token", "add", "webonly", "--datasets", "web", "--state", tmp_path)
    server = serve(root / "web", root / "wiki", "--secure", "--state", tmp_path, workers=0)
    link = ["url", "--state", tmp_path, "--host", server.url]
    full, limited = server_command(*link), server_command(*link, "--token", "webonly")
    loader = batchwire.Loader(full, {"web": 1, "wiki": 1}, batch_size=4, timeout=5)
    assert len(loader.batch(0)["label"]) == 4
    alone = batchwire.Loader(limited, {"web": 1}, batch_size=4, timeout=5)
    assert len(alone.batch(0)["label"]) == 4
    # Swap in the limited token after the datasets were described, since describing them with it
    # would already fail.
    loader._job.connection = alone._job.connection
    for read in (lambda: loader.batch(0), loader.preview):
        with pytest.raises(batchwire.RequestError, match="unknown dataset 'wiki'"):
            read()


@pytest.mark.slow
def test_a_mix_keeps_its_data_across_replicas_and_growth(serve, root, tmp_path):
    for name in ("web", "wiki"):
        shutil.copytree(root / name, tmp_path / name)
    first = serve(root / "web", root / "wiki", workers=0)
    second = serve(tmp_path / "web", tmp_path / "wiki", workers=2)
    arguments = {"dataset": {"web": 2, "wiki": 1}, "batch_size": 4, "transforms": AUGMENT}
    expected = digests(batchwire.Loader(first.url, **arguments))
    loader = batchwire.Loader(f"{first.url},{second.url}", **arguments)
    batches = iter(loader)
    got, state = digests(islice(batches, 2)), loader.state_dict()
    write_images(tmp_path / "wiki", {"c": 2}, seed=900)
    second.reload()
    first.stop()
    assert got + digests(batches) == expected
    resumed = batchwire.Loader(second.url, **arguments)
    resumed.load_state_dict(state)
    assert digests(resumed) == expected[2:]
    with pytest.raises(batchwire.RequestError, match="classes differ"):
        batchwire.Loader(second.url, **arguments).batch(0)
