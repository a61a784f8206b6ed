"""Tests that every argument of every accepted torchvision class is honoured or refused."""

import inspect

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
from batchwire._from_torchvision import (
    _CHOICES,
    _NO_CHANGE,
    _ON_PIXELS,
    _ON_TENSORS,
    _TO_BYTES,
    _TO_DTYPE,
    from_torchvision,
)
from support.harness import noise

ACCEPTED = {*_ON_PIXELS, *_ON_TENSORS, *_TO_BYTES, *_TO_DTYPE, *_NO_CHANGE, *_CHOICES}
CLASSES = [
    getattr(version, name)
    for version in (v1, v2)
    for name in sorted({*ACCEPTED, "Compose", "ToTensor"})
    if hasattr(version, name)
]
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
EXACT, BILINEAR = v1.InterpolationMode.NEAREST_EXACT, v1.InterpolationMode.BILINEAR

# Each argument has two values. The first is used where the argument is required. The second is the
# one under test, and differs from the default.
VALUES = {
    **dict.fromkeys(("size", "target_size", "kernel_size", "min_size", "degrees"), (3, 5)),
    **dict.fromkeys(("padding", "threshold", "bits", "sharpness_factor", "min_area"), (3, 5)),
    **dict.fromkeys(("fill", "value", "shear", "sigma", "num_ops", "magnitude"), (0, 5)),
    **dict.fromkeys(("severity", "mixture_width", "chain_depth", "trials"), (0, 5)),
    **dict.fromkeys(("max_size", "num_magnitude_bins", "num_classes"), (0, 20)),
    **dict.fromkeys(("p", "alpha", "distortion_scale", "min_scale", "max_scale"), (0, 0.7)),
    **dict.fromkeys(("min_aspect_ratio", "max_aspect_ratio"), (0, 0.7)),
    **dict.fromkeys(("brightness", "contrast", "saturation", "hue", "scale"), (0, (0.2, 0.3))),
    **dict.fromkeys(("ratio", "translate", "scale_range", "sampler_options"), (0, (0.2, 0.3))),
    **dict.fromkeys(("center", "side_range"), (0, (2, 3))),
    **dict.fromkeys(("mean", "std"), ([0.5], [0.25])),
    **dict.fromkeys(("expand", "pad_if_needed", "inplace", "vertical_flip"), (False, True)),
    **dict.fromkeys(("antialias", "all_ops", "clip"), (True, False)),
    "interpolation": (BILINEAR, Image.Resampling.BICUBIC),
    "padding_mode": ("constant", "edge"),
    "num_output_channels": (1, 3),
    "policy": (0, v1.AutoAugmentPolicy.SVHN),
    "format": ("XYXY", "XYWH"),
    "dtype": (torch.float32, torch.float16),
    "transforms": ([v2.CenterCrop(1), v2.CenterCrop(2)], [v2.CenterCrop(3), v2.CenterCrop(4)]),
    "clamping_mode": ("auto", None),
    "labels_getter": ("default", None),
    "quality": (30, 60),
    ("ElasticTransform", "sigma"): (0, 3.0),
    ("ElasticTransform", "interpolation"): (BILINEAR, v1.InterpolationMode.NEAREST),
    ("GaussianNoise", "mean"): (0, 0.25),
    ("RandomResize", "max_size"): (9, 20),
    ("RandomChoice", "p"): (0, [0.25, 0.75]),
    ("ToDtype", "scale"): (False, True),
}
REFUSED = {
    "antialias": "antialias",
    "dtype": "torch.float32",
    "clamping_mode": "clamping_mode",
    "labels_getter": "labels_getter",
}
EVERY_ARGUMENT = [
    pytest.param(kind, name, id=f"{kind.__module__}.{kind.__name__}-{name}")
    for kind in CLASSES
    for name, parameter in inspect.signature(kind).parameters.items()
    if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
]


@pytest.mark.parametrize(("kind", "argument"), EVERY_ARGUMENT)
def test_each_argument_reaches_the_step_or_is_refused(kind, argument):
    def values(name):
        # A KeyError here means that torchvision has a new argument. Add it to VALUES.
        return VALUES.get((kind.__name__, name)) or VALUES[name]

    def read(arguments):
        before = FLOATS if kind.__name__ in _ON_TENSORS else [v2.ToImage()]
        return from_torchvision([*before, kind(**arguments)])[0]

    parameters = inspect.signature(kind).parameters
    required = {n: values(n)[0] for n, each in parameters.items() if each.default is each.empty}
    given, usual = {**required, argument: values(argument)[1]}, read(required)
    if argument in REFUSED:
        with pytest.raises(TypeError, match=f"{kind.__name__} .*{REFUSED[argument]}"):
            read(given)
        return
    assert (read(given) == usual) == (argument == "inplace")
    if kind.__name__ in _ON_PIXELS | _ON_TENSORS:
        assert getattr(T, kind.__name__)(**given) in read(given)


def test_an_argument_that_a_later_torchvision_adds_is_refused_unless_it_is_the_default():
    def __init__(self, size, snap=False):
        self.size, self.snap = size, snap

    later = type("CenterCrop", (), {"__init__": __init__, "__module__": v2.CenterCrop.__module__})
    assert from_torchvision([later(3)])[0] == [T.CenterCrop(3)]
    with pytest.raises(TypeError, match="only with the default snap"):
        from_torchvision([later(3, snap=True)])


def with_hook(step):
    step.register_forward_hook(lambda *arguments: 0)
    return step


def with_method(step):
    step.make_params = lambda inputs: {}
    return step


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([v2.ToImage(), v2.Resize(8, 0)], "NEAREST_EXACT"),
        ([v2.ToImage(), v2.Resize(8, Image.Resampling.NEAREST)], "NEAREST_EXACT"),
        ([v2.ToImage(), v2.Resize(8, antialias=None)], "antialias=True"),
        ([v2.ToImage(), v1.ToTensor()], "does not scale a tensor"),
        ([v2.ToImage(), v2.RandomRotation(9, BILINEAR, fill=None)], "needs fill=0"),
        ([v2.ToImage(), v2.AugMix(fill=0)], "needs fill=None"),
        ([v2.RandomRotation(9, expand=True, center=(1, 2))], "not with both"),
        ([v2.Pad(1, {tv_tensors.Image: 9, "others": 0})], "PIL.Image.Image at this step"),
        ([v2.ToImage(), v2.Pad(1, {tv_tensors.Image: 9, tv_tensors.Video: 8})], "one fill"),
        ([v2.Pad(1, {tv_tensors.Mask: 0.5, "others": 0})], "whole number"),
        ([v2.ToImage(), v2.ToDtype({"others": torch.float32})], "converts only images"),
        ([v2.CutMix(labels_getter=lambda batch: batch["coarse"])], "labels_getter"),
        ([v2.CutMix(labels_getter=lambda batch: batch["coarse"]["label"])], "labels_getter"),
        ([v2.MixUp(labels_getter=lambda batch: batch[1] if batch[2] else 0)], "labels_getter"),
        ([v2.SanitizeBoundingBoxes(labels_getter=lambda sample: None)], "labels_getter"),
        ([v2.SanitizeBoundingBoxes(labels_getter=lambda sample: [*sample])], "labels_getter"),
        ([with_hook(v2.Resize(8))], "hook"),
        (with_hook(v2.Compose([v2.Resize(8)])), "hook"),
        ([with_method(v2.RandomCrop(8))], "replaced method"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_honoured_is_refused_when_the_loader_is_made(steps, cause):
    with pytest.raises(TypeError, match=cause):
        batchwire.Loader("127.0.0.1:1", "any", batch_size=1, transforms=steps)


PHOTO = Image.fromarray(noise(4, 5) // 2 + 64).resize((37, 26), Image.BILINEAR)
SAMPLE = {
    "image": np.asarray(PHOTO),
    "mask": noise(26, 37)[..., 0] % 5,
    "boxes": np.float32([[1, 1, 15, 11], [2, 2, 2.5, 9], [9, 3, 50, 8]]),
    "labels": np.arange(3),
    "label": 1,
    "area": np.float32([7, 8, 9]),
    "weights": np.float32([4, 5, 6]),
}
KINDS = {"mask": "mask", "boxes": "boxes:xyxy", "area": "per_instance", "weights": "plain"}


@pytest.fixture(scope="module")
def served():
    data = {"splits": {"train": [SAMPLE] * 2}, "kinds": KINDS | {"labels": "per_instance"}}
    with batchwire_server.start({"scene": data}, functions=[], workers=0) as server:

        def first(steps, fields):
            with batchwire.Loader(server.url, batch_size=2, transforms=steps, fields=fields) as one:
                return {name: np.asarray(values[0]) for name, values in one.batch(0).items()}

        yield first


@pytest.mark.parametrize(
    "steps",
    [
        v1.Compose([]),
        [v1.Compose([])],
        v1.Compose([v1.Compose([]), v1.ToTensor()]),
        [v1.RandomApply([], 1), torch.nn.Sequential()],
        [v2.RandomChoice([v2.Identity(), v2.RandomInvert(1)], [1, 0])],
        *([v2.Resize(20, method)] for method in map(Image.Resampling, range(6))),
        [v1.Resize(20, Image.Resampling.BICUBIC), v1.PILToTensor()],
        [v2.RandAugment(0, interpolation=Image.Resampling.BILINEAR)],
        [v2.Resize(None, max_size=20)],
        [v2.Pad((0, 30)), v2.Resize(None, max_size=100)],
        [v2.Resize(20, antialias=False)],
        [v2.ToImage(), v2.Resize(13, EXACT, antialias=False)],
        [v1.ToTensor(), v1.RandomErasing(1, scale=(0, 1e-5), value="random", inplace=True)],
        [v1.ToTensor(), v1.Normalize(torch.tensor([0.5]), np.array([0.5]), inplace=True)],
    ],
)
def test_ordinary_arguments_give_torchvisions_pixels(served, steps):
    theirs = np.asarray(v1.Compose(steps if isinstance(steps, list) else [steps])(PHOTO))
    ours = served(steps, ["image"])["image"]
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_allclose(ours, theirs, atol=1 if ours.dtype == np.uint8 else 1e-6)


@pytest.mark.parametrize(
    "step",
    [
        v2.Pad(2, {tv_tensors.Image: (1, 0, 1), tv_tensors.Mask: 255, "others": 0}),
        v2.RandomApply([v2.Pad(2, {tv_tensors.Mask: 9, "others": 1})], 1),
        v2.ToDtype({tv_tensors.Image: None, tv_tensors.Mask: torch.int64, "others": None}),
        *(v2.ClampBoundingBoxes(mode) for mode in ("auto", "soft", "hard")),
        v2.SanitizeBoundingBoxes(labels_getter=lambda sample: (sample["labels"], sample["area"])),
    ],
)
def test_arguments_about_masks_and_boxes_give_torchvisions_fields(served, step):
    sample = {name: torch.tensor(SAMPLE[name]) for name in ("labels", "area")} | {
        "image": PHOTO,
        "mask": tv_tensors.Mask(SAMPLE["mask"]),
        "boxes": tv_tensors.BoundingBoxes(SAMPLE["boxes"], format="XYXY", canvas_size=(26, 37)),
    }
    theirs = v2.Compose([*FLOATS, step])(sample)
    for name, values in served([*FLOATS, step], list(sample)).items():
        np.testing.assert_allclose(values, theirs[name], atol=1e-6, err_msg=name)


def test_a_fill_for_masks_applies_to_its_own_step_alone(served):
    mask = served([v2.Pad(1, {tv_tensors.Mask: 9, "others": 0}), v2.Pad(1)], ["mask"])["mask"]
    assert (mask[0, 0], mask[1, 1]) == (0, 9)


@pytest.mark.parametrize("getter", [lambda batch: batch["label"], lambda batch: batch[1]])
def test_a_getter_of_the_label_mixes_it(served, getter):
    steps = [*FLOATS, v2.MixUp(num_classes=3, labels_getter=getter)]
    np.testing.assert_allclose(served(steps, ["image", "label"])["label"], [0, 1, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (v2.SanitizeBoundingBoxes(labels_getter=lambda each: each["weights"]), "picks 'weights'"),
        (v2.Pad(1, {tv_tensors.Mask: -1, "others": 0}), "fill -1 for masks does not fit"),
    ],
)
def test_an_argument_that_the_fields_cannot_honour_is_refused(served, step, cause):
    with pytest.raises(batchwire.RequestError, match=cause):
        served([step], ["image", "mask", "boxes"])
