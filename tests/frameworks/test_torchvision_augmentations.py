"""Compares colour transforms and augmentation policies with torchvision's and timm's.

The tests compare both the pixels and the distribution of the random draws.
"""

import itertools
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import auto_augment as timm
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire.transforms._timm_config import WEIGHTS, parse_config
from batchwire_server.transforms.image import degradations, elastic, warps
from batchwire_server.transforms.policies import (
    policy_operations,
    timm_policy,
    torchvision_policies,
)
from batchwire_server.transforms.policies.auto_augment_tables import PAIRS
from support.harness import difference, noise
from support.pipelines import apply, apply_to

PHOTO = np.asarray(
    Image.fromarray(noise(9, 12) // 2 + 40).resize((90, 70), Image.Resampling.BICUBIC)
)
GREY, SMALL = PHOTO[..., 1:2], PHOTO[::3, ::3]
NEAREST = v2.InterpolationMode.NEAREST


def theirs(transform, image):
    return transform(torch.tensor(image).movedim(-1, -3)).movedim(-3, -1).numpy()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, ()) for name in ("RandomInvert", "RandomEqualize", "RandomAutocontrast")),
        *(("RandomSolarize", (threshold,)) for threshold in (0, 100.5, 128, 255)),
        *(("RandomPosterize", (bits,)) for bits in (0, 3, 8)),
        *(("RandomAdjustSharpness", (factor,)) for factor in (0, 0.3, 2, 7.7)),
    ],
    ids=str,
)
def test_single_changes_give_torchvisions_bytes(name, arguments):
    ours, reference = (getattr(each, name)(*arguments, p=1) for each in (T, v2))
    for image in (PHOTO, GREY, noise(33, 47), noise(2, 5), np.full_like(PHOTO, 9)):
        assert np.array_equal(apply(image[None], ours)[0], theirs(reference, image))
    clip = np.stack([PHOTO, PHOTO // 2])
    assert np.array_equal(apply(clip[None], ours, kind="clip")[0], theirs(reference, clip))


@pytest.mark.parametrize("image", [noise(224, 224), PHOTO, GREY], ids=["noise", "photo", "grey"])
def test_a_strong_jitter_gives_torchvisions_bytes(image):
    ranges = [(0.2, 1.8)] * 3 + [(-0.5, 0.5)]
    changes = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)
    ours = apply(np.stack([image] * 60), T.ColorJitter(*ranges))
    for made, draws in zip(ours, Draws(0, 0, np.arange(60, dtype="u8")).uniform(8), strict=True):
        expected = image
        for n in np.argsort(draws[4:]):
            amount = float(ranges[n][0] + (ranges[n][1] - ranges[n][0]) * draws[n])
            expected = theirs(lambda x, n=n, amount=amount: changes[n](x, amount), expected)
        assert np.array_equal(made, expected)


def test_photometric_distortion_has_torchvisions_outcomes():
    torch.manual_seed(0)
    arguments = ((1.4, 1.4), (1.7, 1.7), (0.4, 0.4), (0.1, 0.1), 0.7)
    ours = apply(np.stack([SMALL] * 3000), T.RandomPhotometricDistort(*arguments))
    reference = v2.RandomPhotometricDistort(*arguments)
    expected = Counter(theirs(reference, SMALL).tobytes() for _ in range(3000))
    assert distance(Counter(each.tobytes() for each in ours), expected) < 0.12


def distance(first, second):
    """Return the total variation distance between the distributions of two Counters."""
    shares = (first[key] / first.total() - second[key] / second.total() for key in first | second)
    return sum(map(abs, shares)) / 2


@pytest.mark.parametrize("policy", v2.AutoAugmentPolicy)
def test_the_tables_are_torchvisions(policy):
    pairs = v2.AutoAugment(policy)._policies
    expected = [tuple((name, p, level or 0) for name, p, level in pair) for pair in pairs]
    assert list(PAIRS[T.AutoAugment(policy).policy]) == expected


@pytest.mark.parametrize(
    ("policy", "scale", "bins"),
    [
        (v2.AutoAugment(), torchvision_policies.USUAL, 10),
        (v2.AugMix(), torchvision_policies.MIXED, 10),
        (v2.RandAugment(), torchvision_policies.USUAL, 31),
        (v2.TrivialAugmentWide(), torchvision_policies.WIDE, 31),
    ],
    ids=["auto", "mix", "rand", "wide"],
)
def test_each_operation_at_each_level_is_torchvisions(policy, scale, bins):
    for name, (magnitudes_of, is_signed) in policy._AUGMENTATION_SPACE.items():
        magnitudes = magnitudes_of(bins, 70, 90)
        for level, sign in zip(range(bins), itertools.cycle((1, -1))):
            magnitude = 0 if magnitudes is None else float(magnitudes[level])
            magnitude *= sign if is_signed else 1
            amount = torchvision_policies.amount_of(name, level / (bins - 1), sign, scale, 70, 90)
            # torchvision computes in float32, so its value can fall just short of 16.
            if name.startswith("Translate"):
                assert amount == int(magnitude * (1 + 1e-6)), (name, level)
            elif name == "Solarize":  # Here its float32 value can fall just past 119.
                assert amount == pytest.approx(255 * magnitude, abs=1e-4), level
            elif name.startswith(("Shear", "Rotate")):
                assert amount == pytest.approx(magnitude), (name, level)
            else:
                arguments = {"transform_id": name, "magnitude": magnitude, "fill": policy._fill}
                change = partial(
                    policy._apply_image_or_video_transform, interpolation=NEAREST, **arguments
                )
                ours = torchvision_policies.recoloured(name, amount, PHOTO)
                assert difference(ours, theirs(change, PHOTO)).max() <= 1, (name, level)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("AutoAugment", {"policy": policy}) for policy in v2.AutoAugmentPolicy),
        ("AugMix", {"interpolation": NEAREST}),
        ("AugMix", {"severity": 9, "mixture_width": 2, "chain_depth": 2, "alpha": 0.3, "fill": 99}),
        ("AugMix", {"severity": 10, "mixture_width": 1, "all_ops": False, "fill": 99}),
        ("RandomPhotometricDistort", {}),
        ("RandomSolarize", {"threshold": 90, "p": 0.2}),
    ],
    ids=str,
)
def test_pixels_are_distributed_as_torchvisions(name, arguments):
    torch.manual_seed(0)
    # AutoAugment needs more samples, because inverting spreads the pixel values widely.
    count = 8000 if name == "AutoAugment" else 2500
    ours = apply(np.stack([SMALL] * count), getattr(T, name)(**arguments))
    transform = getattr(v2, name)(**arguments)
    check_distributed_alike(ours, np.stack([theirs(transform, SMALL) for _ in ours]))


@pytest.mark.parametrize("fill", [None, 150])
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_a_policys_warps_are_torchvisions(method, fill):
    reference = v2.RandAugment(1, 11, interpolation=v2.InterpolationMode(method), fill=fill)
    ours = apply(np.stack([PHOTO] * 60), T.RandAugment(1, 11, interpolation=method, fill=fill))
    seen = set()
    for made, draws in zip(ours, Draws(0, 0, np.arange(60, dtype="u8")).uniform(3), strict=True):
        name, sign = (
            torchvision_policies.OPERATIONS[int(draws[0] * 14)],
            -1 if draws[2] < 0.5 else 1,
        )
        if name in ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"):
            magnitude = sign * float(reference._AUGMENTATION_SPACE[name][0](31, 70, 90)[11])
            change = partial(
                reference._apply_image_or_video_transform,
                transform_id=name,
                magnitude=magnitude,
                interpolation=reference.interpolation,
                fill=reference._fill,
            )
            if method == "bicubic":  # torchvision has bicubic warps only for Pillow images.
                assert (
                    difference(made, np.asarray(change(Image.fromarray(PHOTO)))) > 1
                ).mean() < 1e-3
            else:
                assert difference(made, theirs(change, PHOTO)).max() <= 2
            seen.add(name)
    assert len(seen) == 5


def check_distributed_alike(ours, expected):
    for statistic in (np.mean, np.std):
        assert np.abs(statistic(ours, axis=0) - statistic(expected, axis=0)).mean() < 2
    changes = (np.abs(each - np.float32(SMALL)).mean((1, 2, 3)) for each in (ours, expected))
    first, second = (np.quantile(each, np.linspace(0.05, 0.95, 19)) for each in changes)
    assert np.abs(first - second).mean() < 2


@pytest.mark.parametrize("name", sorted(set().union(*WEIGHTS.values())))
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_each_of_timms_operations_is_timms(name, method, monkeypatch):
    hparams = {
        "magnitude_max": 30,
        "interpolation": Image.Resampling[method.upper()],
        "img_mean": 0,
    }
    for level, sign, image in itertools.product((0, 2.7, 9, 10, 23), (1, -1), (PHOTO, GREY)):
        monkeypatch.setattr(timm, "_randomly_negate", lambda value, sign=sign: sign * value)
        reference = timm.AugmentOp(name, 1, level, hparams)
        expected = np.atleast_3d(reference(Image.fromarray(image.squeeze())))
        ours = timm_policy.operation_of(name, level, sign, method, 70, 90)
        if not isinstance(ours, policy_operations.Motion):
            assert difference(ours(image), expected).max() <= 1, level
            continue
        # Skip the picture's edge, where Pillow's bilinear filter does not blend with the fill.
        white = warps.warp(np.full_like(image, 255), *ours)
        clear = (white == 0) | (white == 255)
        assert (difference(warps.warp(image, *ours), expected)[clear] <= 2).mean() > 0.999, level


CONFIGS = [
    *("rand-m9-mstd0.5-inc1", "rand", "rand-m7-n3-p0.8-inc0", "rand-m15-mmax14-mstd2-n1-p1"),
    *("rand-m8-mstd101-n4-tweights", "rand-t3a-m6-mstd1.0", "rand-m6-inc1-n5-t3aw"),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_timms_strings_draw_timms_operations_and_levels(config, monkeypatch):
    random.seed(0)
    np.random.seed(0)
    reference, ours, expected = timm.rand_augment_transform(config), [], []
    weights = WEIGHTS[parse_config(config).operations]
    assert sorted(weights) == sorted(op.name for op in reference.ops)
    if reference.choice_weights is not None:
        shares = [weights[op.name] / sum(weights.values()) for op in reference.ops]
        np.testing.assert_allclose(shares, reference.choice_weights)

    def record(name, level, sign, interpolation, height, width):
        ours.append((name, level, interpolation))
        return lambda pixels: pixels

    monkeypatch.setattr(timm_policy, "operation_of", record)
    apply(np.zeros((8000, 1, 1, 3), np.uint8), T.TimmRandAugment(config))
    for op in reference.ops:
        op.level_fn = lambda level, _: (level,)
        op.aug_fn = lambda _, level, name=op.name, **others: expected.append((name, level))
    for _ in range(8000):
        reference(None)
    assert len(ours) == pytest.approx(len(expected), rel=0.04)
    assert distance(*(Counter(each[0] for each in made) for made in (ours, expected))) < 0.04
    first, second = (
        np.quantile([each[1] for each in made], np.linspace(0.05, 0.95, 19))
        for made in (ours, expected)
    )
    assert np.abs(first - second).max() < 0.2
    assert distance(Counter(each[2] for each in ours), Counter(bilinear=1, bicubic=1)) < 0.02


@pytest.mark.parametrize("config", CONFIGS[:3])
def test_pixels_are_distributed_as_timms(config):
    random.seed(0)
    np.random.seed(0)
    reference, image = timm.rand_augment_transform(config), Image.fromarray(SMALL)
    ours = apply(np.stack([SMALL] * 4000), T.TimmRandAugment(config))
    check_distributed_alike(ours, np.stack([reference(image) for _ in ours]))


@pytest.mark.parametrize("quality", [1, 30, 100])
def test_a_jpeg_has_torchvisions_bytes(quality):
    for image in (PHOTO, GREY, noise(33, 47), noise(1, 1)):
        assert np.array_equal(
            apply(image[None], T.JPEG(quality))[0], theirs(v2.JPEG(quality), image)
        )


def test_a_jpegs_quality_includes_both_ends():
    made = apply(np.stack([SMALL] * 30), T.JPEG((10, 12)))
    assert {each.tobytes() for each in made} == {
        theirs(v2.JPEG(quality), SMALL).tobytes() for quality in (10, 11, 12)
    }


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize("image", [PHOTO, PHOTO / np.float32(255)], ids=["uint8", "float32"])
def test_the_same_noise_gives_torchvisions_values(image, clip):
    torch.manual_seed(0)
    drawn = torch.randn(image.shape).numpy()
    torch.manual_seed(0)
    expected = F.gaussian_noise(torch.tensor(image), 0.05, 0.4, clip).numpy()
    made = degradations.with_noise(T.GaussianNoise(0.05, 0.4, clip), image, drawn)
    assert made.dtype == expected.dtype
    np.testing.assert_allclose(made, expected, atol=1e-6)


@pytest.mark.parametrize("fill", [0, 200])
def test_the_same_displacement_gives_torchvisions_pixels(fill):
    step, (height, width) = T.ElasticTransform((150, 60), (4, 3), fill=fill), PHOTO.shape[:2]
    draw = Draws(0, 0, np.zeros(1, np.uint64)).uniform(1).item()
    shifts = np.stack(elastic.shifts_of(step, (height, width), draw), axis=-1)
    displacement = torch.tensor(shifts * 2 / [width, height])[None]
    expected = theirs(partial(F.elastic, displacement=displacement, fill=[fill]), PHOTO)
    assert difference(apply(PHOTO[None], step)[0], expected).max() <= 2


@pytest.mark.parametrize("sigma", [0, (2, 4)])
def test_displacements_are_as_large_and_as_smooth_as_torchvisions(sigma):
    def measures(shifts):
        return [
            each.std((0, 1)) for each in (shifts, np.diff(shifts, axis=0), np.diff(shifts, axis=1))
        ]

    torch.manual_seed(0)
    made = v2.ElasticTransform((50, 20), sigma).make_params([torch.zeros(1, 400, 600)])
    ours = elastic.shifts_of(T.ElasticTransform((50, 20), sigma), (400, 600), 0.5)
    expected = measures(made["displacement"][0].numpy() * [300, 200])
    np.testing.assert_allclose(measures(np.stack(ours, axis=-1)), expected, rtol=0.06)


@pytest.mark.parametrize(
    ("name", "arguments"), [("FiveCrop", [(21, 33)]), ("TenCrop", [43]), ("TenCrop", [70, True])]
)
def test_fixed_crops_are_torchvisions_in_its_order(name, arguments):
    made = apply_to({"image": PHOTO[None]}, {"image": "image"}, [getattr(T, name)(*arguments)])
    expected = getattr(v2, name)(*arguments)(Image.fromarray(PHOTO))
    for number, (item, crop) in enumerate(zip(made.items(), expected, strict=True), 1):
        assert item[0] == f"view{number}"
        assert np.array_equal(item[1][0], crop)
