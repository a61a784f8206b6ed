"""Tests that boxes, instance masks and key points stay on their objects in any pipeline."""

import numpy as np
import pytest

from batchwire import Field
from batchwire import transforms as T
from batchwire._shared.fields import BOX_KINDS
from batchwire._tail.tail import Tail
from batchwire_server.decoders.image.rgb import turn_upright
from batchwire_server.decoders.masks.mask_image import MaskSettings
from batchwire_server.errors import BadSample, Refused
from batchwire_server.fields import coordinates
from batchwire_server.fields.coordinates import Keypoints, from_corners, to_corners
from batchwire_server.fields.exif_coordinates import placed_on_image
from batchwire_server.transforms import Stage, plan_step
from support.harness import noise
from support.painted_objects import SCHEMA, box_around, scene, through
from support.pipelines import apply_to

UPRIGHT = [
    *(T.Resize(100), T.Resize((150, 130), "bicubic"), T.Resize(110, "lanczos")),
    *(T.CenterCrop((130, 100)), T.RandomCrop(100, 9, True), T.Pad((3, 9, 20, 1))),
    T.RandomResizedCrop(120, (0.4, 1)),
    *(T.RandomHorizontalFlip(0.7), T.RandomVerticalFlip(0.7), T.RandomTranslation(40)),
    *(T.ScaleJitter((160, 160), (0.8, 1.4)), T.RandomShortestSize([100, 140], 200)),
    T.RandomZoomOut(side_range=(1, 1.3), p=0.8),
    T.RandomApply([T.RandomIoUCrop(0.7), T.SanitizeBoundingBoxes()], 0.9),
    T.RandomChoice([T.RandomHorizontalFlip(1), T.CenterCrop(110), T.SanitizeBoundingBoxes(8)]),
]
FITTING = [T.RandomResize(100, 150), T.Letterbox(150, fill=0), T.Letterbox((128, 192), multiple=16)]
TURNING = [
    *(T.RandomRotation(180), T.RandomRotation(180, "bilinear", expand=True)),
    T.RandomRotation(30, "bicubic", center=(40, 50)),
    T.RandomAffine(40, (0.2, 0.2), (0.9, 1.3), 15, "bilinear"),
    T.RandomPerspective(0.3, 0.9),
]


def pipeline(seed, steps):
    random = np.random.default_rng(seed)
    return [steps[number] for number in random.integers(len(steps), size=random.integers(1, 5))]


def grown(mask, by):
    padded = np.pad(mask, by)
    return np.lib.stride_tricks.sliding_window_view(padded, (2 * by + 1,) * 2).any(axis=(2, 3))


def assert_masks_hold_the_points(made):
    for mask, points in zip(made["masks"], made["points"], strict=True):
        for x, y, visibility in points.tolist():
            assert mask[int(y), int(x)] if visibility else x == y == 0


@pytest.mark.parametrize(
    "steps",
    [UPRIGHT, [*FITTING, T.RandomHorizontalFlip()], UPRIGHT + 2 * TURNING],
    ids=["upright", "fitting", "turning"],
)
def test_each_object_is_where_its_box_mask_and_points_say(steps):
    objects = handed = 0
    for seed in range(120):
        made = through(scene(seed), pipeline(seed, steps), seed)
        assert_masks_hold_the_points(made)
        rows = (made[name] for name in ("labels", "boxes", "masks", "points"))
        for label, box, mask, points in zip(*rows, strict=True):
            painted, mask = made["image"][..., label] > 127, mask > 0
            # A thin sliver of an object may be lost in resampling.
            if max(painted.sum(), mask.sum()) < 200:
                continue
            objects += 1
            assert not (painted & ~grown(mask, 2)).any(), seed
            assert not (mask & ~grown(painted, 2)).any(), seed
            slack = (box_around(painted) - box) * [1, 1, -1, -1]
            assert slack.min() > -2, seed
            assert slack.max() < 2 or TURNING[0] in steps, seed
            # After any mirroring, the left key point must still be on the left.
            if points[:, 2].all():
                (x1, y1), (x2, y2) = points[1:, :2] - points[0, :2]
                assert x1 * y2 < x2 * y1, seed
                handed += 1
    assert objects > 250
    assert handed > 150


@pytest.mark.parametrize("policy", [T.RandAugment(3, 20), T.TrivialAugmentWide()], ids=str)
def test_the_policies_move_objects_too(policy):
    moved = 0
    for seed in range(40):
        sample = scene(seed)
        made = through(sample, [policy], seed)
        assert_masks_hold_the_points(made)
        moved += not np.array_equal(made["boxes"], sample["boxes"])
        for box, mask in zip(made["boxes"], made["masks"], strict=True):
            assert not mask.any() or ((box_around(mask) - box) * [1, 1, -1, -1]).min() > -2
    assert moved > 10


@pytest.mark.parametrize("kind", BOX_KINDS)
def test_every_format_gives_the_same_boxes(kind):
    for seed in range(12):
        sample, steps = scene(seed), [*pipeline(seed, UPRIGHT + TURNING), T.SanitizeBoundingBoxes()]
        expected = through(sample, steps, seed)["boxes"]
        sample["boxes"] = from_corners(sample["boxes"].astype(float), kind, (120, 160), "float32")
        steps.append(T.ConvertBoundingBoxFormat("XYXY", relative=False))
        made = through(sample, steps, seed, boxes=Field("float32", (None, 4), kind))
        np.testing.assert_allclose(made["boxes"], expected, atol=1e-3)


def test_relative_boxes_are_shares_of_the_width_and_the_height():
    boxes = np.float32([[0.5, 0.25, 0.1, 0.5]])
    corners = to_corners(boxes, "boxes:cxcywh:relative", (40, 200))
    np.testing.assert_allclose(corners, [[90, 0, 110, 20]], atol=1e-5)


@pytest.mark.parametrize("step", UPRIGHT + FITTING + TURNING, ids=lambda step: step.name)
def test_a_picture_without_objects_passes(step):
    made = through(scene(0, count=0) | {"masks": np.zeros((0, 0, 0), np.uint8)}, [step])
    assert made["masks"].shape == (0, *made["image"].shape[:2])
    assert (made["boxes"].shape, made["points"].shape) == ((0, 4), (0, 3, 3))


def test_samples_of_one_shape_move_together_as_they_do_alone():
    scenes = [scene(seed) for seed in range(5)]
    kinds = {"image": "image", "boxes": "boxes:xyxy", "masks": "instances"}
    steps = [T.RandomCrop(100, 4), T.RandomHorizontalFlip(), T.RandomResizedCrop(60)]
    steps += [T.RandomCrop(50), T.RandomApply([T.RandomRotation(30)])]
    together = apply_to({name: np.stack([s[name] for s in scenes]) for name in kinds}, kinds, steps)
    for row, sample in enumerate(scenes):
        for name, alone in through({name: sample[name] for name in kinds}, steps, row).items():
            np.testing.assert_array_equal(together[name][row], alone)


def test_what_was_cropped_away_does_not_come_back():
    steps = [T.CenterCrop((120, 30)), T.Pad(80), T.RandomRotation((45, 45))]
    made = through(scene(0), steps)
    assert made["points"][:, 0, 2].tolist() == [0, 2, 0]
    assert through(scene(0), [*steps, T.SanitizeBoundingBoxes()])["labels"].tolist() == [1]


def test_the_copies_in_a_reflected_border_are_no_objects():
    sample = scene(0)
    made = through(sample, [T.Pad(30, padding_mode="reflect")])
    assert made["image"][:, :30].any()
    np.testing.assert_array_equal(made["boxes"], sample["boxes"] + 30)
    np.testing.assert_array_equal(
        made["masks"], np.pad(sample["masks"], [(0, 0), (30, 30), (30, 30)])
    )


def test_fields_with_other_counts_or_sizes_are_errors():
    with pytest.raises(BadSample, match="3 in 'boxes' and 2 in 'labels'"):
        through(scene(0) | {"labels": np.arange(2)}, [T.SanitizeBoundingBoxes()])
    with pytest.raises(ValueError, match="image, masks must be of one size"):
        through(scene(0) | {"masks": np.ones((3, 5, 5), np.uint8)}, [T.Resize(50)])
    with pytest.raises(Refused, match="one box a sample"):
        lone = Field("float32", (4,), "boxes:xyxy")
        through(scene(0), [T.SanitizeBoundingBoxes()], boxes=lone)


def test_a_perspective_leaves_flow_behind_and_never_folds_a_picture():
    schema = {"image": SCHEMA["image"], "flow": Field("float32", (None, None, 2), "flow")}
    assert list(plan_step(T.RandomPerspective(), Stage(schema)).after.refused) == ["flow"]
    for seed in range(60):
        size = (1 + seed % 7, 1 + seed // 7)
        sample = {"image": noise(*size), "boxes": np.float32([[0, 0, *size[::-1]]])}
        assert np.isfinite(through(sample, [T.RandomPerspective(1, 1)], seed)["boxes"]).all()


@pytest.mark.parametrize("orientation", range(2, 9))
def test_boxes_and_points_turn_as_exif_turns_their_image(orientation):
    stored = np.zeros((20, 30), np.uint8)
    stored[2:7, 10:19], stored[3, 11] = 1, 2
    upright, field = turn_upright(stored, orientation), Keypoints("float32", (1, 2), "keypoints")
    for before, after, settings in (
        (stored, upright, MaskSettings(masks_drawn_on="stored")),
        (upright, upright, MaskSettings(masks_drawn_on="upright")),
        (upright, stored, MaskSettings(masks_drawn_on="upright", exif="ignore")),
    ):
        image = orientation, stored.shape
        box = placed_on_image("b", box_around(before)[None], SCHEMA["boxes"], image, settings)
        assert box.tolist() == [box_around(after).tolist()]
        point = placed_on_image("p", np.argwhere(before == 2)[:, ::-1], field, image, settings)
        assert point.tolist() == np.argwhere(after == 2)[:, ::-1].tolist()
    with pytest.raises(BadSample, match="masks_drawn_on"):
        placed_on_image("b", np.ones((1, 4)), SCHEMA["boxes"], image, MaskSettings())


def test_unused_new_arguments_are_not_sent():
    assert list(T.RandomRotation(5).arguments()) == ["degrees", "interpolation", "fill", "relative"]
    assert "center" not in T.RandomAffine(5).arguments()
    assert T.RandomAffine(5, center=(0, 0)).arguments()["center"] == [0, 0]
    assert T.Resize(5, "nearest-exact") == T.Resize(5, "nearest")


@pytest.mark.parametrize("place", range(4))
def test_padding_is_zero_wherever_it_stands_in_the_tail(place):
    steps = [T.Normalize(0.5, (0.2, 0.3, 0.4)), T.RandomErasing(0), T.ChannelsFirst()]
    images = [noise(300, 210, 1), noise(20, 333, 2)]
    schema = {"image": SCHEMA["image"], "mask": Field("uint8", (None, None), "mask", widens=True)}
    unpadded = Tail(schema, steps, 0, 0)({"image": images, "mask": []}, 0, 2)["image"]
    steps.insert(place, T.PadBatch(32, mask_fill=255))
    dirty = Tail(schema, steps, 0, 0, lambda shape, dtype: np.full(shape, 7, dtype))
    batch = dirty({"image": images, "mask": [each[..., 0] // 2 for each in images]}, 0, 2)
    assert (batch["image"].shape, batch["mask"].dtype) == ((2, 3, 320, 352), np.int64)
    for row, image in enumerate(unpadded):
        widths = [(0, 0), (0, 320 - image.shape[1]), (0, 352 - image.shape[2])]
        np.testing.assert_array_equal(batch["image"][row], np.pad(image, widths))
        np.testing.assert_array_equal(batch["pixel_mask"][row], np.pad(image[0] < 9, widths[1:]))
    np.testing.assert_array_equal(batch["mask"] != 255, batch["pixel_mask"])


def test_boxes_under_an_upright_move_get_the_bytes_of_the_general_rule():
    rng, shortened = np.random.default_rng(0), 0
    odd_values = [0.0, -0.0, 50.0, np.nan, np.inf, 1e300]
    for number in range(600):
        corners = np.sort(rng.uniform(-20, 70, (3, 2, 2)), 1).reshape(3, 4)
        corners[rng.random((3, 4)) < 0.05] = rng.choice(odd_values)
        matrix = [
            coordinates.translation(*rng.choice([0, -0.0, 7, -50], 2)),
            coordinates.scaling((50, 50), rng.integers(1, 99, 2).tolist()).matrix,
            coordinates.reversal((50, 50), *rng.random(3) < 0.4).matrix,
        ][number % 3]
        if (made := coordinates._moved_upright(corners, matrix)) is not None:
            assert made.tobytes() == coordinates._moved_hulls(corners, matrix).tobytes()
            shortened += 1
    assert 200 < shortened < 550
