"""Tests that each accepted torchvision class matches torchvision on each dtype, or is refused."""

import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import batchwire
import batchwire_server
from batchwire import transforms as T
from batchwire._from_torchvision import _ON_PIXELS, _ON_TENSORS, from_torchvision
from batchwire_server.pipeline.step_planner import plan_stages
from batchwire_server.transforms import Stage
from batchwire_server.transforms.base import corrections_of
from support.harness import noise

SMOOTH = np.stack(
    [Image.fromarray(noise(3, 4, n) // 2 + 64).resize((16, 12), Image.BILINEAR) for n in (1, 2)]
)
PIXELS = {
    "uint8": SMOOTH,
    "uint16": SMOOTH.astype(np.uint16) * 257,
    "int16": (SMOOTH.astype(np.int16) - 128) * 200,
    "float32": SMOOTH.astype(np.float32) / 255,
}
BOXES = np.float32([[1, 1, 15, 11], [2, 2, 2.5, 9], [9, 3, 20, 8]])
SCALED = v2.ToDtype(torch.float32, scale=True)
BILINEAR = v1.InterpolationMode.BILINEAR
REFUSALS = (batchwire.RequestError, TypeError)

VIEWS = ("FiveCrop", "TenCrop")

# These arguments allow few random outcomes, so that batchwire's result can be found among
# torchvision's.
ARGUMENTS = {
    "Resize": {"size": 7},
    "CenterCrop": {"size": (14, 9)},
    "RandomCrop": {"size": (14, 17), "padding": 1},
    "RandomResizedCrop": {"size": 7, "scale": (0.75, 0.75), "ratio": (1, 1)},
    "Pad": {"padding": (1, 2), "fill": 1},
    "RandomRotation": {"degrees": (25, 25), "interpolation": BILINEAR, "fill": 1},
    "RandomAffine": {"degrees": (5, 5), "scale": (0.8, 0.8), "interpolation": BILINEAR},
    "RandomPerspective": {"distortion_scale": 0.13, "p": 1},
    "ColorJitter": {"brightness": (1.2, 1.2), "hue": (0.1, 0.1)},
    "GaussianBlur": {"kernel_size": 3, "sigma": 1.5},
    "RandomPhotometricDistort": {
        **dict.fromkeys(("brightness", "contrast", "saturation"), (1.1, 1.1)),
        "hue": (0, 0),
        "p": 1,
    },
    "RandomSolarize": {"threshold": 1, "p": 1},
    "RandomPosterize": {"bits": 3, "p": 1},
    "RandomAdjustSharpness": {"sharpness_factor": 2, "p": 1},
    "RandAugment": {"num_ops": 1, "interpolation": BILINEAR},
    "TrivialAugmentWide": {"num_magnitude_bins": 2, "interpolation": BILINEAR},
    "AutoAugment": {"interpolation": BILINEAR},
    "AugMix": {"severity": 1, "mixture_width": 1, "chain_depth": 1, "alpha": 1000.0},
    "ScaleJitter": {"target_size": (8, 8), "scale_range": (1, 1)},
    "RandomShortestSize": {"min_size": [6, 9]},
    "RandomResize": {"min_size": 6, "max_size": 9},
    "ElasticTransform": {"alpha": 0.0, "sigma": 1.0},
    "JPEG": {"quality": 90},
    "GaussianNoise": {"mean": 0.1, "sigma": 0.0},
    **{name: {"size": 7} for name in VIEWS},
    "RandomZoomOut": {"side_range": (1.25, 1.25), "fill": 1, "p": 1},
    "RandomIoUCrop": {"min_scale": 0.9, "max_scale": 0.9, "sampler_options": [0.1]},
    "ConvertBoundingBoxFormat": {"format": "CXCYWH"},
    "Normalize": {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)},
    "RandomErasing": {"p": 1, "scale": (0.6, 0.6), "ratio": (0.75, 0.75), "value": 1},
    "MixUp": {"alpha": 1000.0, "num_classes": 2},
    "CutMix": {"alpha": 1000.0, "num_classes": 2},
    **{
        f"Random{name}": {"p": 1}
        for name in [
            "HorizontalFlip",
            "VerticalFlip",
            "Grayscale",
            "Invert",
            "Equalize",
            "Autocontrast",
        ]
    },
}
NEEDS_UINT8 = {
    *("ColorJitter", "RandomPhotometricDistort", "RandomSolarize", "RandomPosterize", "AugMix"),
    *("RandomAdjustSharpness", "RandomInvert", "RandomEqualize", "RandomAutocontrast"),
    *("RandAugment", "TrivialAugmentWide", "AutoAugment", "JPEG"),
}
NEEDS_BOXES = {name for name in _ON_PIXELS if "Box" in name or "IoU" in name}
CLASSES = [
    getattr(version, name)
    for version in (v1, v2)
    for name in sorted(_ON_PIXELS | _ON_TENSORS)
    if hasattr(version, name)
]


@batchwire_server.transform
def to_16_bits(sample):
    return {**sample, "image": sample["image"].astype(np.uint16) * 257}


@batchwire_server.transform
def to_8_bits(sample):
    return {**sample, "image": (sample["image"] * 255).round().astype(np.uint8)}


@batchwire_server.transform
def square(sample):
    return {**sample, "image": sample["image"] ** 2}


@pytest.fixture(scope="module")
def first_batch():
    def dataset(pixels):
        rows = [{"image": each, "label": n, "boxes": BOXES} for n, each in enumerate(pixels)]
        return {"splits": {"train": rows}, "kinds": {"image": "image", "boxes": "boxes:xyxy"}}

    data = {dtype: dataset(pixels) for dtype, pixels in PIXELS.items()}
    functions = [to_16_bits, to_8_bits, square]
    with batchwire_server.start(data, functions=functions, workers=0) as server:

        def read(dtype, steps, fields=("image", "label")):
            arguments = {"batch_size": 2, "shuffle": False, "transforms": steps, "fields": fields}
            with batchwire.Loader(server.url, dtype, **arguments) as loader:
                return loader.batch(0)

        yield read


def difference(ours, theirs):
    """Return the largest difference between two images, in 255ths of the largest value."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return np.inf
    ours, theirs = ours.double(), theirs.double()
    return float(255 * (ours - theirs).abs().max() / theirs.abs().max())


def outcomes(step, batch):
    """Yield torchvision's results for the first image, over many random draws."""
    name, wide = type(step).__name__, batch.dtype == torch.uint16
    given = batch.int() if wide else batch  # torch lacks most operations for uint16
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(12, 16))
    torch.manual_seed(0)
    for _ in range(1500):
        if name in ("MixUp", "CutMix"):
            made = step(given, torch.arange(2))[0][0]
        elif name in NEEDS_BOXES:
            made = step({"image": given[0], "boxes": boxes, "labels": torch.arange(3)})["image"]
        else:
            made = step(given[0])[2] if name in VIEWS else step(given[0])
        yield made.to(torch.uint16) if wide else made


@pytest.mark.parametrize("scales", [False, True], ids=["as stored", "scaled"])
@pytest.mark.parametrize("dtype", PIXELS)
@pytest.mark.parametrize(
    "kind", CLASSES, ids=lambda kind: f"{2 if '.v2' in kind.__module__ else 1}-{kind.__name__}"
)
def test_each_class_gives_torchvisions_values_or_is_refused(first_batch, kind, dtype, scales):
    name = kind.__name__
    before, step = [v2.ToImage(), *[SCALED] * scales], kind(**ARGUMENTS.get(name, {}))
    is_float = scales or dtype == "float32"
    is_refused = (
        (name in NEEDS_UINT8 and dtype != "uint8")
        or (name == "Normalize" and not scales)
        or (name == "MixUp" and not is_float)
        or (name in ("GaussianBlur", "GaussianNoise") and dtype != "uint8" and not is_float)
    )
    if is_refused:
        with pytest.raises(REFUSALS, match=name):
            first_batch(dtype, [*before, step])
        return
    fields = ["view3" if name in VIEWS else "image", "boxes" if name in NEEDS_BOXES else "label"]
    ours = first_batch(dtype, [*before, step], fields)[fields[0]][0]
    batch = torch.stack([v2.Compose(before)(each) for each in PIXELS[dtype]])
    levels = 3 if dtype == "uint8" or name == "MixUp" else 0.1
    # Use the v2 class, because several v1 classes do not accept floats.
    if scales and name in NEEDS_UINT8:
        step = getattr(v2, name)(**ARGUMENTS[name])
    if scales and name == "JPEG":  # torchvision compresses only uint8.
        step, batch = v2.Compose([step, SCALED]), torch.tensor(PIXELS[dtype]).movedim(-1, 1)
    least = np.inf
    for theirs in outcomes(step, batch):
        if (least := min(least, difference(ours, theirs))) <= levels:
            break
    assert least <= levels


with warnings.catch_warnings(action="ignore"):  # v2.ToTensor is deprecated.
    V2_TO_TENSOR = v2.ToTensor()
NORMALIZE = v2.Normalize([0.5], [0.25])
CONVERSIONS = {
    "v1 ToTensor": [v1.ToTensor()],
    "v2 ToTensor": [V2_TO_TENSOR],
    "ToImage": [v2.ToImage(), v2.Identity(), v2.ToPureTensor()],
    "scaled": [v2.ToImage(), SCALED],
    "unscaled": [v2.ToImage(), v2.ToDtype(torch.float32)],
    "unscaled, then scaled": [v2.ToImage(), v2.ToDtype(torch.float32), SCALED],
    "ToTensor, then scaled": [v1.ToTensor(), v1.CenterCrop(8), SCALED, NORMALIZE],
    "ToTensor, then unscaled": [v1.ToTensor(), v2.ToDtype(torch.float32)],
    "v1 ConvertImageDtype": [v2.ToImage(), v1.ConvertImageDtype(torch.float32)],
    "v2 ConvertImageDtype": [v2.ToImage(), v2.ConvertImageDtype(), NORMALIZE],
    "large figures": [v2.ToImage(), SCALED, v2.Normalize([2], [3])],
    "by type": [v2.ToImage(), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, True)],
    "a nested fill": [v2.ToImage(), SCALED, v2.RandomApply([v2.Pad(1, fill=0.2)], 1), NORMALIZE],
    "geometry last": [v2.ToImage(), SCALED, NORMALIZE, v2.Pad(1, fill=-3), SCALED],
}


@pytest.mark.parametrize("dtype", PIXELS)
@pytest.mark.parametrize("name", CONVERSIONS)
def test_conversions_give_torchvisions_range(first_batch, name, dtype):
    theirs = v2.Compose(CONVERSIONS[name])(PIXELS[dtype][0])
    assert difference(first_batch(dtype, CONVERSIONS[name])["image"][0], theirs) < 0.001


@pytest.mark.parametrize("dtype", PIXELS)
@pytest.mark.parametrize(
    "rest", [[], [v2.RandomInvert(1)], [SCALED], [v2.RandomPosterize(8), SCALED, NORMALIZE]]
)
def test_a_conversion_to_uint8_is_made_or_refused(first_batch, dtype, rest):
    steps = v2.Compose([v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), *rest])
    if dtype.startswith("uint"):
        assert difference(first_batch(dtype, steps)["image"][0], steps(PIXELS[dtype][0])) < 0.001
    else:
        with pytest.raises(batchwire.RequestError, match=f"torch.uint8.*{dtype}"):
            first_batch(dtype, steps)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([T.Custom("to_16_bits"), v2.ToImage(), SCALED], SMOOTH / 255),
        ([T.Custom("to_16_bits"), v1.ToTensor()], PIXELS["uint16"]),
        ([v1.ToTensor(), T.Custom("square"), SCALED], (SMOOTH / 255) ** 2),
        ([v1.ToTensor(), T.Custom("to_8_bits"), SCALED], SMOOTH / 255),
        ([v1.ToTensor(), v2.RandomApply([T.Custom("square")], 1)], (SMOOTH / 255) ** 2),
        ([T.ToFloat(), v1.ToTensor()], SMOOTH / 255),
        (
            [v1.ToTensor(), v2.RandomApply([T.Pad((0, 1), fill=1)], 1)],
            np.pad(SMOOTH / 255, [(0, 0), (1, 1), (0, 0), (0, 0)], constant_values=1),
        ),
    ],
)
def test_conversions_follow_the_dtype_that_other_steps_give(first_batch, steps, expected):
    ours = first_batch("uint8", steps)["image"].permute(0, 2, 3, 1)
    np.testing.assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", PIXELS)
def test_a_bare_normalize_measures_the_converted_values(first_batch, dtype):
    steps = [v2.ToImage(), SCALED, v2.RandomHorizontalFlip(), T.Normalize()]
    ours = first_batch(dtype, steps)["image"].numpy()
    np.testing.assert_allclose(ours.mean((0, 2, 3)), 0, atol=1e-3)
    np.testing.assert_allclose(ours.std((0, 2, 3)), 1, atol=1e-3)


@pytest.mark.parametrize(
    ("steps", "misread"),
    [
        ([v1.ToTensor()], "uint16 int16 float32"),
        ([v2.ToImage(), SCALED, NORMALIZE], "uint16 int16"),
        ([v2.ToImage(), SCALED, v2.Pad(1), NORMALIZE], "uint16 int16"),
        ([v2.ToImage(), SCALED, v2.RandomApply([v2.Pad(1, 1)]), NORMALIZE], "uint16 int16 float32"),
        ([v2.ToImage(), v2.ToDtype(torch.float32), v2.Pad(1, fill=3)], ""),
        ([v2.ToImage(), v2.RandomHorizontalFlip()], ""),
    ],
)
def test_only_pipelines_that_0_2_0_misread_have_corrections(steps, misread):
    def is_corrected(dtype):
        stage = Stage({"image": batchwire.Field(dtype, (12, 16, 3), "image")})
        _, planned = plan_stages(stage, from_torchvision(steps)[0], {})
        return corrections_of(each.step for each in planned)

    assert list(filter(is_corrected, PIXELS)) == misread.split()
