"""Finding each image's mask and split, and masks whose numbers would be wrong."""

import numpy as np
import pytest
from PIL import Image

from batchwire_server.errors import BadSample
from harness import noise, save
from opening import configure, opened, reading_forbidden, sample
from pasting import refused
from writers import write

HALVES = np.tile(np.repeat(np.uint8([0, 1]), 3), (4, 1))


def build(root, images, masks, numbers=range(3)):
    for n in numbers:
        save(noise(4, 6, n), root / images.format(n))
        if masks:
            save(HALVES * (n + 1), root / masks.format(n))
    return root


def mask_values(sources):
    return {
        name: [sample(source, n).get("mask", np.array(0)).max() for n in range(len(source))]
        for name, source in sources.items()
    }


def save_with_palette(path, indices, palette):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    image.save(path)


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("image/{}.png", "label/{}.png"),
        ("images/a_{}.jpg", "annotations/trimaps/a_{}.png"),
        ("images/town/{}.jpg", "masks/town/{}.png"),
        ("train/{}.png", "trainannot/{}.png"),
        ("train/{}.jpg", "train_masks/{}_mask.png"),
    ],
)
def test_masks_are_found_in_the_usual_places(tmp_path, images, masks):
    assert mask_values(opened(build(tmp_path, images, masks))) == {"train": [1, 2, 3]}


@pytest.mark.parametrize("paths", ["train", ["train", "trainannot"]])
def test_a_named_split_finds_the_masks_beside_it(tmp_path, paths):
    build(tmp_path, "train/{}.png", "trainannot/{}.png")
    sources = opened(configure(tmp_path, d={"splits": {"train": paths}}))
    assert mask_values(sources) == {"train": [1, 2, 3]}


@pytest.mark.parametrize("layout", ["{split}/{part}/{{}}.png", "{part}/{split}/{{}}.png"])
def test_a_split_without_masks_is_served_without_them(tmp_path, layout):
    build(tmp_path, *(layout.format(split="train", part=part) for part in ("images", "masks")))
    sources = opened(build(tmp_path, layout.format(split="test", part="images"), None, [5]))
    assert mask_values(sources) == {"test": [0], "train": [1, 2, 3]}
    assert list(sources["test"].schema) == ["image"]


@pytest.mark.parametrize(
    ("folder", "line"),
    [
        ("ImageSets/Segmentation", "p{}\r\n"),
        ("masks", "p{} 1 1 1\n"),
        (".", "images/p{0}.jpg masks/p{0}.png\n"),
    ],
)
def test_lists_divide_the_pairs_into_splits(tmp_path, folder, line):
    build(tmp_path, "images/p{}.jpg", "masks/p{}.png")
    write(tmp_path / folder / "train.txt", line.format(2) + line.format(0))
    listed = write(tmp_path / folder / "val.txt", line.format(1))
    assert mask_values(opened(tmp_path)) == {"train": [1, 3], "val": [2]}
    named = configure(tmp_path, d={"format": "segmentation", "splits": {"all": ".", "v": listed}})
    assert mask_values(opened(named)) == {"all": [1, 2, 3], "v": [2]}
    write(listed, line.format(1) + line.format(9))
    assert "val.txt, line 2" in refused(tmp_path)


def test_two_masks_for_one_image_are_refused(tmp_path):
    save(HALVES, build(tmp_path, "images/{}.png", "masks/{}_gt.png") / "masks/1_seg.png")
    assert "two masks for one image: 1_gt.png and 1_seg.png" in refused(tmp_path)


@pytest.mark.parametrize("channels", [2, 4])
def test_a_mask_drawn_in_alpha_is_never_all_background(tmp_path, channels):
    build(tmp_path, "images/{}.png", "masks/{}.png")
    pixels = np.zeros((4, 6, channels), np.uint8)
    pixels[..., -1] = HALVES * 255
    save(pixels, tmp_path / "masks/1.png")
    with pytest.raises(BadSample, match="alpha"):
        sample(opened(tmp_path)["train"], 1)
    save(pixels, tmp_path / "masks/0.png")
    assert "alpha" in refused(tmp_path)
    save(np.dstack([HALVES * 255] * channels), tmp_path / "masks/0.png")
    assert np.array_equal(sample(opened(tmp_path)["train"], 0)["mask"], HALVES * 255)


def test_palettes_that_differ_are_refused_also_past_the_probed_masks(tmp_path):
    build(tmp_path, "images/{:02}.png", "masks/{:02}.png", range(64))
    for n in range(64):
        save_with_palette(tmp_path / f"masks/{n:02}.png", HALVES, [0, 0, 0, 255, 0, 0, n, n, n])
    save_with_palette(tmp_path / "masks/01.png", 1 - HALVES, [255, 0, 0, 0, 0, 0])
    with pytest.raises(BadSample, match="palettes differ"):
        sample(opened(tmp_path)["train"], 1)
    save_with_palette(tmp_path / "masks/02.png", 1 - HALVES, [255, 0, 0, 0, 0, 0])
    assert "02.png: the masks' palettes differ" in refused(tmp_path)
    source = opened(configure(tmp_path, d={"path": ".", "mask_palettes": "ignore"}))["train"]
    assert np.array_equal(sample(source, 2)["mask"], 1 - HALVES)


def test_a_second_start_opens_no_image_or_mask(tmp_path):
    first = opened(build(tmp_path, "images/{}.png", "masks/{}.png"))["train"]
    with reading_forbidden():
        assert opened(tmp_path)["train"].schema == first.schema
