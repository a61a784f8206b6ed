"""The transforms that make up a pipeline, such as crops, flips and normalisation.

    from batchwire import transforms as T

    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToFloat(), T.ChannelsFirst()]

Pass such a list as a Loader's `transforms`. A transform only describes what to do, and is not
callable. It checks its arguments when it is created, and is sent to the server, which does the
work. A few steps at the end of a pipeline, such as `Normalize`, run in the client instead.

Where torchvision has a transform of the same name, the arguments and their meaning are the same.
Unlike in torchvision, images are (H, W, C) until `ChannelsFirst`. Geometric transforms also move a
sample's masks, boxes, key points and optical flow. See docs/transforms.md for more.
"""

from typing import TYPE_CHECKING

from batchwire._shared.message_text import unknown_name as _unknown_name
from batchwire.transforms._base import Transform
from batchwire.transforms._caffe import CaffeTransform
from batchwire.transforms._colour import (
    ColorJitter,
    GaussianBlur,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomHSV,
    RandomInvert,
    RandomPhotometricDistort,
    RandomPosterize,
    RandomSolarize,
)
from batchwire.transforms._containers import Custom, RandomApply, RandomChoice, Views
from batchwire.transforms._degradations import JPEG, GaussianNoise
from batchwire.transforms._detection import (
    ClampBoundingBoxes,
    ConvertBoundingBoxFormat,
    Letterbox,
    PadBatch,
    RandomIoUCrop,
    RandomResize,
    RandomShortestSize,
    RandomZoomOut,
    SanitizeBoundingBoxes,
    ScaleJitter,
)
from batchwire.transforms._fixed_crops import FiveCrop, TenCrop
from batchwire.transforms._flow import ScaleFlow, StackPair
from batchwire.transforms._geometry import (
    CenterCrop,
    ElasticTransform,
    Pad,
    RandomAffine,
    RandomCrop,
    RandomHorizontalFlip,
    RandomPerspective,
    RandomResizedCrop,
    RandomRotation,
    RandomTranslation,
    RandomVerticalFlip,
    Resize,
    ResizeToBucket,
)
from batchwire.transforms._mixing import CutMix, MixUp, RandomErasing
from batchwire.transforms._policies import (
    AugMix,
    AutoAugment,
    RandAugment,
    TimmRandAugment,
    TrivialAugmentWide,
)
from batchwire.transforms._sequences import PadToLongest, Tokenize
from batchwire.transforms._speech import (
    AddNoise,
    LogMel,
    RandomAudioCrop,
    Resample,
    SpecAugment,
    Spectrogram,
    SpeedPerturbation,
)
from batchwire.transforms._values import RGB, ChannelsFirst, Grayscale, Normalize, ToFloat
from batchwire.transforms._video import InjectAction, ReshapePatch, ReverseTime

__all__ = [
    "JPEG",
    "RGB",
    "AddNoise",
    "AugMix",
    "AutoAugment",
    "CaffeTransform",
    "CenterCrop",
    "ChannelsFirst",
    "ClampBoundingBoxes",
    "ColorJitter",
    "ConvertBoundingBoxFormat",
    "Custom",
    "CutMix",
    "ElasticTransform",
    "FiveCrop",
    "GaussianBlur",
    "GaussianNoise",
    "Grayscale",
    "InjectAction",
    "Letterbox",
    "LogMel",
    "MixUp",
    "Normalize",
    "Pad",
    "PadBatch",
    "PadToLongest",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAudioCrop",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHSV",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomIoUCrop",
    "RandomPerspective",
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomResize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomTranslation",
    "RandomVerticalFlip",
    "RandomZoomOut",
    "Resample",
    "ReshapePatch",
    "Resize",
    "ResizeToBucket",
    "ReverseTime",
    "SanitizeBoundingBoxes",
    "ScaleFlow",
    "ScaleJitter",
    "SpecAugment",
    "Spectrogram",
    "SpeedPerturbation",
    "StackPair",
    "TenCrop",
    "TimmRandAugment",
    "ToFloat",
    "Tokenize",
    "Transform",
    "TrivialAugmentWide",
    "Views",
]

if not TYPE_CHECKING:  # Type checkers should still flag a misspelt name.

    def __getattr__(name: str) -> None:
        raise AttributeError(_unknown_name("transform", name, sorted(Transform.by_name)))
