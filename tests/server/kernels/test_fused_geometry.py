"""Tests that fused steps give the bytes of the same steps one by one, without a server."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from batchwire import Field
from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire_server.decoders.image.kernel_jpeg import Encoded
from batchwire_server.errors import BadSample
from batchwire_server.kernels.render import resize
from batchwire_server.pipeline.apply_steps import apply_steps
from batchwire_server.pipeline.fusion import Chain
from batchwire_server.pipeline.step_planner import plan_stages
from batchwire_server.transforms import Stage
from batchwire_server.transforms.base import ShapeError
from batchwire_server.transforms.job_facts import JobFacts
from support import jpegs

IMAGE = Field("uint8", (None, None, 3), "image", (0, 255))
COMPANIONS = {
    "mask": Field("uint8", (None, None), "mask"),
    "depth": Field("float32", (None, None, 2), "dense"),
    "masks": Field("bool", (None, None, None), "instances"),
    "boxes": Field("float32", (None, 4), "boxes:xyxy"),
}


def random_steps(rng, resizes=True):
    """Return a few random geometric steps, all of which can be fused."""

    def size():
        return tuple(rng.integers(1, 70, 2).tolist())

    def sides():
        return tuple(rng.integers(0, 9, 4).tolist())

    def fill():
        return tuple(rng.integers(0, 256, rng.choice([1, 3])).tolist())

    def method():
        return str(rng.choice(["bilinear", "bicubic", "nearest"]))

    makers = [
        T.RandomHorizontalFlip,
        T.RandomVerticalFlip,
        lambda: T.CenterCrop(size()),
        lambda: T.RandomCrop(size(), sides(), pad_if_needed=True, fill=fill()),
        lambda: T.Pad(sides(), fill()),
    ]
    if resizes:
        makers += [
            lambda: T.Resize(size(), method()),
            lambda: T.RandomResizedCrop(size(), interpolation=method()),
        ]
    return [make() for make in rng.choice(makers, rng.integers(1, 5))]


def run_both_ways(specs, schema, samples, given=None, seed=0):
    """Return the samples from a chain, and those from the same steps one by one.

    The chain gets `given` as its pictures, if that is set.
    """
    _, steps = plan_stages(Stage(schema, JobFacts(mask_fill=255)), specs, {})
    main_picture = "" if given is None else "image"
    chain = Chain(
        steps, schema, SimpleNamespace(schema=schema, main_picture=main_picture, seek_index=None)
    )
    positions = np.arange(len(samples["image"]), dtype=np.uint64)

    def draws_of(slot):
        return Draws(seed, slot, positions)

    made = chain.apply(samples if given is None else {**samples, "image": given}, draws_of)
    return chain, made, apply_steps(steps, samples, draws_of)


def check(specs, schema, samples, given=None, seed=0):
    chain, made, expected = run_both_ways(specs, schema, samples, given, seed)
    for name in made:
        np.testing.assert_array_equal(made[name], expected[name], f"{name}: {specs}", strict=True)
    return chain


def random_jpeg(rng):
    pixels = jpegs.picture(rng, *rng.integers(1, 90, 2))
    return jpegs.encode(pixels, rng.choice(jpegs.SAMPLINGS), int(rng.integers(1, 9)))


def test_any_order_of_steps_is_fused_for_a_photo_and_its_masks(each_instruction_set):
    rng = np.random.default_rng(0)
    for seed in range(120):
        data = random_jpeg(rng)
        image = jpegs.by_pillow(data)[None]
        size = image.shape[1:3]
        samples = {
            "image": image,
            "mask": rng.integers(0, 200, (1, *size), np.uint8),
            "depth": rng.random((1, *size, 2), np.float32),
            "masks": rng.random((1, 1 + seed % 3 if seed % 7 else 0, *size)) < 0.5,
            "boxes": np.sort(rng.random((1, 3, 2, 2), np.float32) * 50, 2).reshape(1, 3, 4),
        }
        specs = random_steps(rng)
        if seed % 5 == 0:
            specs.insert(0, T.RandomZoomOut(7, (1, 2)))
        elif seed % 5 == 1:
            specs.insert(0, T.Letterbox((40, 56)) if seed % 2 else T.RandomResize(20, 50))
        given = [Encoded(data, upright=True)] if seed % 3 else image
        chain = check(specs, {"image": IMAGE, **COMPANIONS}, samples, given, seed)
        assert len(chain.fused) == len(specs)


@pytest.mark.parametrize("frames", [(), (2,)])
def test_a_stack_of_small_images_is_fused_with_its_masks_beside_it(frames):
    rng = np.random.default_rng(1)
    for seed in range(100):
        size = tuple(rng.integers(1, 40, 2).tolist())
        schema = {
            "image": Field("uint8", (*frames, *size, 3), "clip" if frames else "image"),
            "mask": Field("int16", size, "mask"),
        }
        samples = {n: rng.integers(0, 256, (6, *f.shape), f.dtype) for n, f in schema.items()}
        specs = random_steps(rng, resizes=seed % 4 == 0)
        assert len(check(specs, schema, samples, seed=seed).fused) == len(specs)


@pytest.mark.parametrize("count", [1, 5])
def test_colour_changes_and_warps_in_place_give_the_bytes_of_the_steps(count):
    rng = np.random.default_rng(5)
    jitter = T.ColorJitter(0.8, 0.8, 0.8, 0.2)
    changes = [
        *(jitter, T.RandomGrayscale(0.5), T.RandomApply([T.GaussianBlur(9), jitter])),
        *(T.RandomRotation(30), T.RandomAffine(9, (0.1, 0.1), interpolation="bilinear", fill=9)),
        *(T.RandAugment(), T.RandomPerspective(), T.RandomChoice([jitter, T.RandomInvert()])),
        *(T.RandomApply([jitter, T.RandomHorizontalFlip()]), T.RandomVerticalFlip()),
    ]
    schema = {"image": Field("uint8", (20, 30, 3), "image", (0, 255))}
    for seed in range(40):
        samples = {"image": rng.integers(0, 256, (count, 20, 30, 3), np.uint8)}
        samples["image"].flags.writeable = False
        specs = [T.RandomCrop(18, padding=2), *(changes[n] for n in rng.choice(len(changes), 3))]
        check(specs, schema, samples, seed=seed)
    chain = check([T.CenterCrop(9), *changes[:8]], schema, samples)
    out = np.zeros((count, 9, 9, 3), np.uint8)
    made = chain.apply(samples, lambda slot: Draws(0, slot, np.arange(count, dtype=np.uint64)), out)
    assert made["image"] is out


def test_views_of_a_jpeg_equal_those_of_its_pixels(each_instruction_set):
    rng = np.random.default_rng(2)
    for seed in range(30):
        data = random_jpeg(rng)
        pipelines = [[*random_steps(rng), T.ColorJitter(0.5)] for _ in range(1 + seed % 3)]
        if seed % 10 == 0:  # These are more views than share one decoding in the kernel.
            pipelines = [[T.RandomResizedCrop(5)]] * 18
        samples, given = {"image": jpegs.by_pillow(data)[None]}, [Encoded(data, upright=True)]
        check([T.Views(pipelines)], {"image": IMAGE}, samples, given, seed)


@pytest.mark.parametrize("spec", [T.Views([[T.CenterCrop(8)]] * 2), T.ColorJitter(0.5), T.Pad(1)])
def test_a_damaged_jpeg_is_not_blamed_on_the_first_step(spec):
    pixels = jpegs.picture(np.random.default_rng(3), 80, 80)
    cut = Encoded(jpegs.encode(pixels, quality=95)[:-500], upright=True)
    with pytest.raises(BadSample, match=r"^damaged JPEG"):
        run_both_ways([spec], {"image": IMAGE}, {"image": pixels[None]}, [cut])


@pytest.mark.parametrize(
    ("spec", "mask_size", "message"),
    [
        (T.CenterCrop(4), (8, 9), "CenterCrop: image, mask must be of one size"),
        (T.RandomCrop(12, padding=1), (8, 8), "RandomCrop: a window of 12 x 12 does not fit"),
        (T.Resize((9000, 7000)), (9, 8), "Resize: image, mask must be of one size"),
    ],
)
def test_a_sample_of_the_wrong_size_gets_the_steps_own_error(spec, mask_size, message):
    image, mask = np.zeros((1, 8, 8, 3), np.uint8), np.zeros((1, *mask_size), np.uint8)
    schema = {"image": IMAGE, "mask": COMPANIONS["mask"]}
    _, steps = plan_stages(Stage(schema), [spec], {})
    chain = Chain(steps, schema, SimpleNamespace(schema=schema, main_picture="", seek_index=None))
    with pytest.raises(ShapeError, match=message):
        chain.apply({"image": image, "mask": mask}, lambda slot: Draws(0, slot, np.uint64([0])))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float64"])
def test_the_nearest_pixel_is_the_one_that_pillow_picks(each_instruction_set, dtype):
    def picked(old_length, length):
        places = Image.fromarray(np.arange(old_length, dtype=np.int32)[None])
        return np.asarray(places.resize((length, 1), Image.Resampling.NEAREST)).ravel()

    rng = np.random.default_rng(4)
    for number in range(200):
        most = [(60, 60), (3000, 4), (4, 3000)][number % 3]
        before, after = rng.integers(1, most, (2, 2)).tolist()
        pixels = rng.integers(0, 256, (*before, 1 + number % 4)).astype(dtype)
        expected = pixels[picked(before[0], after[0])][:, picked(before[1], after[1])]
        np.testing.assert_array_equal(resize(pixels, *after, "nearest"), expected, strict=True)
