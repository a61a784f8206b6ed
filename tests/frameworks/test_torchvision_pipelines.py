"""Tests passing torchvision's own transform objects as a Loader's `transforms`."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import batchwire
from batchwire import transforms as T
from batchwire._from_torchvision import _ON_PIXELS, _ON_TENSORS, from_torchvision
from support.harness import Server, noise, run_python, save

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
LEVEL = 1 / 255
BICUBIC = v1.InterpolationMode.BICUBIC


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines") / "smooth"
    for number in range(4):
        smooth = Image.fromarray(noise(5, 6, number) // 2 + 64).resize((60, 48), Image.BILINEAR)
        save(np.asarray(smooth), root / f"class{number % 2}/{number}.png")
    with Server(root) as server:
        yield root, server


# Each entry is a pipeline and the largest difference allowed, in the units of its output.
FIXED = {
    "v1 validation": (
        v1.Compose([v1.Resize(32), v1.CenterCrop(28), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
        2 * LEVEL / 0.224,
    ),
    "v2 validation": (
        v2.Compose([v2.Resize(32, BICUBIC), v2.CenterCrop(28), *FLOATS, v2.Normalize(MEAN, STD)]),
        2 * LEVEL / 0.224,
    ),
    "geometry after floats": (
        v1.Compose([v1.ToTensor(), v1.Resize((20, 30)), v1.RandomHorizontalFlip(1)]),
        2 * LEVEL,
    ),
    "geometry after Normalize": (
        v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Pad((1, 2, 3, 4))]),
        1e-5,
    ),
    "a fill in floats": (v2.Compose([*FLOATS, v2.Pad((1, 2, 3, 4), fill=1.0)]), 1e-6),
    "a threshold in floats": (v2.Compose([*FLOATS, v2.RandomSolarize(0.425, p=1)]), 1e-6),
    "unscaled floats": (
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize([128] * 3, [64] * 3)]),
        1e-5,
    ),
    "bytes": (v1.Compose([v1.PILToTensor(), v1.RandomVerticalFlip(1)]), 0),
    "v1 ConvertImageDtype": (
        v1.Compose([v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)]),
        1e-6,
    ),
    "Pillow out": (v2.Compose([v2.CenterCrop((20, 30)), v2.RandomInvert(1)]), 0),
    "grey": (v1.Compose([v1.Grayscale(), v1.ToTensor(), v1.Normalize((0.5,), (0.5,))]), 1e-5),
    "RGB of colour": (v2.Compose([v2.RGB(), v2.CenterCrop(28), *FLOATS]), 1e-6),
    "RGB of grey": (v2.Compose([v2.Grayscale(), v2.RGB(), *FLOATS, v2.Normalize(MEAN, STD)]), 1e-5),
    "v1 uneven padding": (
        v1.Compose([v1.RandomCrop((54, 64), (1, 2, 3, 4), fill=9), v1.ToTensor()]),
        1e-6,
    ),
    "v2 uneven padding": (
        v2.Compose([v2.RandomCrop((54, 64), (1, 2, 3, 4), fill=9), *FLOATS]),
        1e-6,
    ),
    "nested": (
        v2.Compose(
            [
                v2.Compose([v2.RandomApply([v2.RandomHorizontalFlip(1)], 1)]),
                v2.RandomChoice([v2.RandomPosterize(3, 1)]),
                *FLOATS,
            ]
        ),
        1e-6,
    ),
    "v1 rotation": (v1.Compose([v1.RandomRotation((90, 90), expand=True), v1.ToTensor()]), 1e-6),
}


@pytest.mark.parametrize("name", FIXED)
def test_layout_dtype_and_values_are_torchvisions(served, name):
    (root, server), (pipeline, tolerance) = served, FIXED[name]
    theirs = [image for image, _ in ImageFolder(root, pipeline)]
    ours = server.loader("smooth", transforms=pipeline, shuffle=False).batch(0)["image"]
    assert isinstance(ours, torch.Tensor) == isinstance(theirs[0], torch.Tensor)
    ours, theirs = np.asarray(ours), np.stack([np.asarray(each) for each in theirs])
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


ARGUMENTS = {
    "Resize": {"size": 20, "max_size": 40},
    "CenterCrop": {"size": (8, 9)},
    "RandomCrop": {"size": 8, "padding": 2, "padding_mode": "reflect"},
    "RandomResizedCrop": {"size": 16, "scale": (0.3, 0.9)},
    "Pad": {"padding": (1, 2), "fill": (1, 2, 3)},
    "RandomRotation": {"degrees": 12, "center": (3, 4)},
    "RandomAffine": {"degrees": 5, "translate": (0.1, 0.2), "scale": (0.8, 1.1), "shear": 4},
    "RandomPerspective": {"distortion_scale": 0.3, "p": 0.7},
    "ColorJitter": {"brightness": 0.4, "hue": 0.1},
    "Grayscale": {"num_output_channels": 3},
    "GaussianBlur": {"kernel_size": (3, 5), "sigma": 1.5},
    "RandomSolarize": {"threshold": 100},
    "RandomPosterize": {"bits": 3, "p": 0.2},
    "RandomAdjustSharpness": {"sharpness_factor": 2},
    "RandAugment": {"num_ops": 3, "magnitude": 5},
    "AugMix": {"severity": 2},
    "ScaleJitter": {"target_size": (30, 40), "scale_range": (0.5, 1.5)},
    "RandomShortestSize": {"min_size": [20, 30], "max_size": 50},
    "RandomResize": {"min_size": 20, "max_size": 30},
    "ElasticTransform": {"alpha": (20.0, 30.0), "sigma": 2.0, "fill": 9},
    "JPEG": {"quality": (20, 90)},
    "GaussianNoise": {"mean": 0.1, "sigma": 0.2, "clip": False},
    "FiveCrop": {"size": (8, 9)},
    "TenCrop": {"size": 8, "vertical_flip": True},
    "RandomZoomOut": {"side_range": (1, 2), "fill": 7},
    "RandomIoUCrop": {"sampler_options": [0.1, 0.5], "trials": 9},
    "ConvertBoundingBoxFormat": {"format": "cxcywh"},
    "Normalize": {"mean": MEAN, "std": STD},
    "RandomErasing": {"p": 0.3, "value": "random"},
    "MixUp": {"alpha": 0.2, "num_classes": 2},
    "CutMix": {"num_classes": 2},
}
CLASSES = [
    (v, name) for v in (v1, v2) for name in sorted(_ON_PIXELS | _ON_TENSORS) if hasattr(v, name)
]


@pytest.mark.parametrize(
    ("version", "name"), CLASSES, ids=lambda each: getattr(each, "__name__", each)
)
def test_each_class_becomes_its_counterpart_with_the_same_arguments(version, name):
    arguments, ours = ARGUMENTS.get(name, {}), getattr(T, name)
    before = FLOATS if name in _ON_TENSORS else []
    steps, _ = from_torchvision([*before, getattr(version, name)(**arguments)])
    assert [step for step in steps if type(step) is ours] == [ours(**arguments)]


def test_a_recipe_gives_the_batches_of_batchwires_own(served):
    theirs = [
        v2.RandomResizedCrop(24),
        v2.TrivialAugmentWide(),
        *FLOATS,
        v2.Normalize(MEAN, STD),
        v2.RandomErasing(),
        v2.RandomChoice([v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)]),
    ]
    ours = [
        T.RandomResizedCrop(24),
        T.TrivialAugmentWide(),
        T.Normalize(MEAN, STD),
        T.RandomErasing(),
        T.RandomChoice([T.MixUp(), T.CutMix()]),
        T.ChannelsFirst(),
    ]
    converted, plain = (
        served[1].loader("smooth", transforms=each).batch(0) for each in (theirs, ours)
    )
    for field in ("image", "label"):
        np.testing.assert_allclose(converted[field], plain[field], atol=1e-5)


class Sly(v2.Resize):
    pass


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([v2.RandomChannelPermutation()], "RandomChannelPermutation has no counterpart"),
        ([v1.Lambda(abs)], "Lambda has no counterpart"),
        ([v2.Resize(8), lambda image: image], "function has no counterpart"),
        ([v2.Compose([Sly(8)])], "Sly has no counterpart"),
        (Sly(8), "Sly has no counterpart"),
        ([v2.ToImage(), v2.ToDtype(torch.float16, scale=True)], "ToDtype is served only"),
        ([v2.ToDtype(torch.float32), v2.ToImage()], "ToDtype does nothing"),
        ([v2.ToImage(), v2.Normalize(MEAN, STD)], "Normalize needs floats"),
        ([v1.ToTensor(), v1.Resize(8, antialias=False)], "Resize is served only with antialias"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_has_no_counterpart_is_refused_by_name_with_the_way_out(steps, cause):
    with pytest.raises(TypeError, match=f"{cause}.*T.Custom"):
        batchwire.Loader("127.0.0.1:1", "any", batch_size=1, transforms=steps)


def test_the_client_imports_no_torch():
    code = (
        "import sys, batchwire as b; b.Loader('a:1', batch_size=1); print('torch' in sys.modules)"
    )
    assert run_python(code) == "False\n"
