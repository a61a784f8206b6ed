"""Tests colour transforms and augmentation policies.

The comparisons with torchvision and timm are in tests/frameworks.
"""

import numpy as np
import pytest
from PIL import Image, ImageOps

from batchwire import Field
from batchwire import transforms as T
from batchwire._shared.draws import Draws, dirichlet
from batchwire.transforms._parser import parse_pipeline
from batchwire_server.errors import Refused
from batchwire_server.transforms import Stage, plan_step
from batchwire_server.transforms.job_facts import JobFacts
from support.harness import noise
from support.in_process import configure, opened
from support.pipelines import apply, apply_to, run_job

IMAGE = noise(24, 30) // 2 + 30
TIMM = T.TimmRandAugment("rand-m9-mstd0.5-inc1")
COLOURS = [
    *(T.RandomInvert(), T.RandomEqualize(), T.RandomAutocontrast(), T.RandomSolarize(90)),
    *(T.RandomPosterize(3), T.RandomAdjustSharpness(2), T.RandomPhotometricDistort()),
    *(T.RandomHSV(), T.JPEG((10, 90))),
]
POLICIES = [T.AutoAugment("svhn", "bicubic"), T.AugMix(), TIMM, T.TimmRandAugment("rand-t3aw")]


def named(step):
    return step.name


def copies(array, count=24):
    return np.stack([array] * count)


@pytest.mark.parametrize(
    ("step", "reference"),
    [
        (T.RandomInvert(0.3), ImageOps.invert),
        (T.RandomEqualize(0.3), ImageOps.equalize),
        (T.RandomSolarize(90, 0.3), lambda image: ImageOps.solarize(image, 90)),
        (T.RandomPosterize(3, 0.3), lambda image: ImageOps.posterize(image, 3)),
    ],
)
def test_a_share_of_the_samples_gets_pillows_change(step, reference):
    made = apply(copies(IMAGE, 300), step)
    is_changed = (made == np.asarray(reference(Image.fromarray(IMAGE)))).all((1, 2, 3))
    assert 0.22 < is_changed.mean() < 0.38
    assert (made[~is_changed] == IMAGE).all()


@pytest.mark.parametrize("step", COLOURS + POLICIES, ids=named)
def test_a_clips_frames_share_their_draws_and_grey_stays_grey(step):
    for image in (IMAGE, IMAGE[..., :1]):
        frames = [image, image[::-1] // 2]
        clips = apply(copies(np.stack(frames)), step, kind="clip")
        for number, frame in enumerate(frames):
            assert np.array_equal(clips[:, number], apply(copies(frame), step))
        assert len(np.unique(clips, axis=0)) > 1


@pytest.mark.parametrize("step", COLOURS + POLICIES, ids=named)
def test_bgr_is_changed_as_the_same_picture_in_rgb_is(step):
    stage = Stage({"x": Field("uint8", IMAGE.shape, "image")}, JobFacts(bgr=True))
    draws = Draws(0, 0, np.arange(24, dtype=np.uint64))
    made = plan_step(step, stage).apply({"x": copies(IMAGE[..., ::-1])}, draws)["x"]
    assert np.array_equal(made[..., ::-1], apply(copies(IMAGE), step))


@pytest.mark.parametrize(
    "step", [T.AutoAugment("svhn"), T.TimmRandAugment("rand-n3-tweights", "nearest", 0)], ids=named
)
def test_a_mask_moves_with_the_image_and_keeps_its_values(step, monkeypatch):
    monkeypatch.setattr(
        "batchwire_server.transforms.policies.policy_operations.recolour", lambda x, *_: x
    )
    samples = {"image": copies(IMAGE), "mask": copies(IMAGE[..., 0])}
    made = apply_to(samples, {"image": "image", "mask": "mask"}, [step])
    assert np.array_equal(made["mask"], made["image"][..., 0])
    assert (made["mask"] != samples["mask"]).any((1, 2)).sum() > 8


@pytest.mark.parametrize(
    "step", [T.AutoAugment("svhn"), T.TimmRandAugment("rand-m5-n1-p1")], ids=named
)
def test_a_box_stays_around_its_object(tmp_path, step):
    mask, box = np.zeros((60, 60), np.uint8), np.float32([[24, 22, 36, 38]])
    mask[22:38, 24:36] = 1
    np.savez(tmp_path / "a.npz", image=copies(noise(60, 60)), mask=copies(mask), box=copies(box))
    keys = {"format": "arrays", "path": ".", "kinds": {"box": "boxes:xyxy"}}
    source = opened(configure(tmp_path, d=keys))["train"]
    made = [run_job(source, [step], index) for index in range(24)]
    for sample in made:
        rows, columns = np.nonzero(sample["mask"])
        around = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(sample["box"][0], around, atol=1.5)
    assert sum(np.abs(sample["box"] - box).max() > 2 for sample in made) >= 3


@pytest.mark.parametrize("step", [T.AugMix(), T.RandomApply([T.AugMix()])], ids=named)
@pytest.mark.parametrize(
    ("kind", "value"), [("mask", IMAGE[..., 0]), ("boxes:xyxy", np.float32([[1, 2, 8, 9]]))]
)
def test_augmix_is_refused_beside_what_lies_on_the_image(tmp_path, step, kind, value):
    np.savez(tmp_path / "a.npz", image=copies(IMAGE, 2), other=copies(value, 2))
    keys = {"format": "arrays", "path": ".", "kinds": {"other": kind}}
    source = opened(configure(tmp_path, d=keys))["train"]
    with pytest.raises(Refused, match=r"""cannot blend 'other' .* fields=\["image"\]"""):
        run_job(source, [step])
    assert run_job(source, [step], fields=["image"])["image"].shape == IMAGE.shape


def test_timms_policy_fills_with_grey():
    made = apply(copies(IMAGE * 0), T.TimmRandAugment("rand-n1-p1-tweights", "nearest"))
    assert np.bincount(made.ravel()).argsort()[-2:].tolist() == [128, 0]


@pytest.mark.parametrize("alpha", [0.001, 0.3, 5])
def test_augmixs_shares_are_dirichlets(alpha):
    draws = Draws(0, 0, np.arange(2000, dtype=np.uint64)).uniform(75).tolist()
    shares = np.array([dirichlet(alpha, 3, row) for row in draws])
    np.testing.assert_allclose(shares.sum(1), 1)
    np.testing.assert_allclose(shares.var(0), 2 / 9 / (3 * alpha + 1), rtol=0.1)


def test_random_interpolation_is_bilinear_or_bicubic_of_the_same_crop():
    made, *others = (
        apply(copies(IMAGE, 100), T.RandomResizedCrop(40, interpolation=method))
        for method in ("random", "bilinear", "bicubic")
    )
    is_bilinear, is_bicubic = ((made == each).all((1, 2, 3)) for each in others)
    assert (is_bilinear != is_bicubic).all()
    assert 35 < is_bilinear.sum() < 65


def test_inplace_changes_neither_what_is_sent_nor_what_is_saved():
    assert T.Normalize(inplace=True) == T.Normalize()
    assert T.Normalize(0.5, 0.25, True).arguments() == {"mean": [0.5], "std": [0.25]}
    assert list(T.RandomErasing(inplace=True).arguments()) == ["p", "scale", "ratio", "value"]


def test_the_threshold_that_is_proposed_inverts_the_same_levels():
    with pytest.raises(ValueError, match="seems to be for floats") as refused:
        T.RandomSolarize(0.5)
    (step,) = parse_pipeline(f"RandomSolarize({str(refused.value).split()[-1][:-1]}, p=1)")
    expected = np.where(IMAGE / 255 >= 0.5, 255 - IMAGE, IMAGE)
    assert np.array_equal(apply(IMAGE[None], step)[0], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TimmRandAugment('augmix-m5')", "must be a string such as"),
        ("TimmRandAugment(9)", "must be a string such as"),
        ("TimmRandAugment('rand-m9-mstdinf')", "section 'mstdinf'"),
        ("TimmRandAugment('rand-m9.5')", "section 'm9.5'"),
        ("TimmRandAugment('rand-w0')", "section 'w0'.*tweights"),
        ("TimmRandAugment('rand-t3b')", "section 't3b'"),
        ("TimmRandAugment('rand-m9-m7')", "gives m twice"),
        ("TimmRandAugment('rand-p1.5')", "p must be from 0 to 1"),
        ("TimmRandAugment('rand-n15-t3aw')", "n must be an integer from 0 to 14"),
        ("RandAugment('rand-m9')", "give it to TimmRandAugment"),
        ("AutoAugment('v0')", "one of 'imagenet', 'cifar10', 'svhn'"),
        ("AugMix(severity=11)", "from 1 to 10"),
        ("RandomPosterize(9)", "from 0 to 8"),
        ("RandomAdjustSharpness(-1)", "from 0 to 1000"),
        ("RandomPhotometricDistort(hue=0.1)", "hue must be 2 values"),
        ("Normalize(0, 1, inplace='yes')", "True or False"),
    ],
)
def test_wrong_arguments_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_pipeline(text)
