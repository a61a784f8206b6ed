"""Tests passing the result of timm's `create_transform` as a Loader's `transforms`."""

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment, create_transform
from timm.data.mixup import mixup_target

import batchwire
import batchwire_server
from batchwire import transforms as T
from batchwire._from_torchvision import from_torchvision
from batchwire.transforms._timm_config import parse_config
from support.harness import noise

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTOS = [Image.fromarray(noise(5, 6, n) // 2 + 64).resize((60, 48), 2) for n in range(4)]


@pytest.fixture(scope="module")
def first_batch():
    rows = [{"image": np.asarray(photo), "label": n} for n, photo in enumerate(PHOTOS)]
    with batchwire_server.start({"photos": rows}, workers=0) as server:

        def read(steps):
            with batchwire.Loader(server.url, batch_size=4, transforms=steps, shuffle=False) as own:
                return own.batch(0)

        yield read


@pytest.mark.parametrize(
    "settings",
    [{}, {"crop_mode": "squash", "interpolation": "bicubic"}, {"use_prefetcher": True}],
    ids=str,
)
def test_evaluation_gives_timms_values(first_batch, settings):
    steps = create_transform(32, **settings)
    ours, theirs = first_batch(steps)["image"], torch.stack(list(map(steps, PHOTOS)))
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    limit = 2 if ours.dtype == torch.uint8 else 2.01 / 255 / min(STD)
    assert (ours.float() - theirs).abs().max() <= limit


def test_the_usual_recipe_gives_the_batches_of_batchwires_own(first_batch):
    settings = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.9, "re_mode": "pixel"}
    theirs = create_transform(32, is_training=True, interpolation="random", **settings)
    ours = [
        T.RandomResizedCrop(32, interpolation="random"),
        T.RandomHorizontalFlip(),
        T.TimmRandAugment("rand-m9-mstd0.5-inc1", fill=(124, 116, 104)),
        T.Normalize(MEAN, STD),
        T.RandomErasing(0.9, (0.02, 1 / 3), (0.3, 1 / 0.3), "random"),
        T.ChannelsFirst(),
    ]
    np.testing.assert_allclose(first_batch(theirs)["image"], first_batch(ours)["image"], atol=1e-5)


@pytest.mark.parametrize(
    "config",
    [
        "rand",
        "rand-m7-n3-p0.8-mmax14",
        "rand-mstd101-inc1",
        "rand-tweights",
        "rand-t3a",
        "rand-t3aw",
    ],
)
def test_a_policys_settings_are_recovered_from_its_object(config):
    policy = auto_augment.rand_augment_transform(
        config, {"interpolation": Image.Resampling.BICUBIC}
    )
    (step,), _ = from_torchvision([policy])
    assert parse_config(step.config) == parse_config(config)
    assert (step.interpolation, step.fill) == ("bicubic", (128, 128, 128))


def with_one_operation_changed():
    policy = auto_augment.rand_augment_transform("rand")
    policy.ops[3].prob = 1
    return [policy]


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (create_transform(32, is_training=True, auto_augment="v0"), "AutoAugment has no"),
        (create_transform(32, crop_mode="border"), "ResizeKeepRatio has no"),
        (create_transform(32, is_training=True, re_prob=1, re_mode="rand"), "mode"),
        (create_transform(32, is_training=True, re_prob=1, re_count=2), "one rectangle"),
        ([auto_augment.rand_augment_transform("rand", transforms=["Invert"])], "own lists"),
        ([auto_augment.rand_augment_transform("rand", {"translate_pct": 0.1})], "a string"),
        (with_one_operation_changed(), "same settings"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(steps, cause):
    with pytest.raises(TypeError, match=cause):
        from_torchvision(steps)


@pytest.mark.parametrize("chance", [0, 1])
def test_smoothed_labels_are_timms_whether_or_not_the_batch_is_mixed(first_batch, chance):
    def labels(smoothing):
        mix = T.MixUp(num_classes=7, label_smoothing=smoothing)
        return first_batch([T.ToFloat(), T.RandomApply([mix], chance)])["label"]

    plain = labels(0)
    assert (plain.max() < 1) == bool(chance)
    smoothed_classes = mixup_target(torch.arange(7), 7, smoothing=0.1).numpy()
    np.testing.assert_allclose(labels(0.1), plain @ smoothed_classes, atol=1e-6)


def test_a_choice_of_mixers_needs_one_smoothing(first_batch):
    mixers = [T.MixUp(num_classes=4, label_smoothing=0.1), T.CutMix(num_classes=4)]
    with pytest.raises(batchwire.RequestError, match="the same label_smoothing"):
        first_batch([T.ToFloat(), T.RandomChoice(mixers)])
