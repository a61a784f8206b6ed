"""Lists the cases of benchmarks/sweep.py: one for each dataset, and some for each transform."""

from typing import NamedTuple

from batchwire import transforms as T
from batchwire_server.formats import FORMATS
from sweep_data import Generator, Size

RAGGED = {"parquet.lists": ("input_ids",), "arrow.lists": ("input_ids",), "demo": ("image",)}
"""The fields whose shapes vary in a dataset, before any transform."""


class Case(NamedTuple):
    """A dataset from sweep_data.py, and a pipeline as text."""

    dataset: str
    pipeline: str = ""
    ragged: tuple[str, ...] = ()
    fields: tuple[str, ...] | None = None

    @property
    def name(self) -> str:
        """The case as the report shows it."""
        return f"{self.dataset}: {self.pipeline}" if self.pipeline else self.dataset


def _on_pixels(side: int) -> list[str]:
    """Return pipelines for images. Steps that would be skipped at random get a probability of 1."""
    half = side // 2
    filters = ("nearest", "bilinear", "bicubic")
    return [
        *(f"Resize({half}, '{each}')" for each in (*filters, "lanczos", "box", "hamming")),
        *(f"RandomRotation(30, '{each}')" for each in filters),
        *(f"RandomCrop({side}, 4, padding_mode='{each}')" for each in ("constant", "reflect")),
        *(f"CenterCrop({half})", f"RandomResizedCrop({half})", "Pad(4)", "RandomTranslation(4)"),
        f"ResizeToBucket({half}, 8)",
        *("RandomHorizontalFlip(1)", "RandomVerticalFlip(1)", "RandomPerspective(p=1)"),
        "RandomAffine(15, (0.1, 0.1), (0.8, 1.2), 10, 'bilinear')",
        *("ColorJitter(0.4, 0.4, 0.4, 0.1)", "RandomPhotometricDistort(p=1)", "GaussianBlur(9)"),
        *("RandomGrayscale(1)", "RandomSolarize(128, 1)", "RandomPosterize(4, 1)"),
        *("RandomAdjustSharpness(2, 1)", "RandomEqualize(1)", "RandomAutocontrast(1)"),
        *("GaussianNoise()", "JPEG(50)", "RandomHSV()", "ElasticTransform()", f"Letterbox({half})"),
        *(f"FiveCrop({half})", f"TenCrop({half})"),
        *("RandomInvert(1)", "Grayscale()", "RandAugment()", "TrivialAugmentWide()"),
        *("AutoAugment()", "AugMix()", "TimmRandAugment('rand-m9-mstd0.5-inc1')"),
        *("RandomErasing(1)", "ToFloat(), MixUp(num_classes=10)", "CutMix(num_classes=10)"),
        *("ToFloat()", "Normalize(0.5, 0.25)", "ChannelsFirst()", "Custom('unchanged')"),
        "RandomApply([RandomInvert(1)])",
        "RandomChoice([RandomInvert(1), RandomVerticalFlip(1)])",
        f"Views([[RandomResizedCrop({half})], [RandomResizedCrop({half})]])",
        f"CaffeTransform({half}, True, (104, 117, 123))",
    ]


def _on_objects(side: int) -> list[str]:
    return [
        *(f"ScaleJitter({side})", f"RandomShortestSize([{side // 2}, {side}])"),
        *("RandomZoomOut(side_range=(1, 2), p=1)", "RandomIoUCrop()", "SanitizeBoundingBoxes()"),
        f"RandomResize({side // 2}, {side})",
        *("ClampBoundingBoxes()", "ConvertBoundingBoxFormat('cxcywh')"),
    ]


def cases(size: Size) -> list[Case]:
    """Return every case. Transforms of images read a database that needs no decoding."""
    side = size.side
    crop, audio = f"RandomResizedCrop({side // 2})", "audio-folder.wav"
    with_masks = ("image", "boxes", "labels", "masks")
    return [
        *(Case(name, ragged=RAGGED.get(name, ())) for name in Generator(size).writers()),
        *(Case("caffe.lmdb", each) for each in _on_pixels(side)),
        *(Case("coco", each, ragged=("image",)) for each in _on_objects(side)),
        *(Case(name, crop) for name in ("image-folder.jpeg", "segmentation", "video-folder")),
        Case("coco", crop, fields=with_masks),
        Case("coco", f"ScaleJitter({side}), PadBatch(32)"),
        Case("segmentation", "RandomRotation(30, 'bilinear')"),
        Case("idx", "RGB()"),
        Case("parquet.lists", "PadToLongest({'input_ids': 0})"),
        *(Case(audio, each) for each in ("Resample(8000)", "RandomAudioCrop(0.25)", "LogMel()")),
        *(Case(audio, each) for each in ("LogMel('whisper')", "LogMel(), SpecAugment()")),
        *(Case(audio, each, ragged=("audio",)) for each in ("SpeedPerturbation()", "AddNoise()")),
        Case("speech", "Spectrogram()"),
        *(Case("moving-mnist", each) for each in ("ReshapePatch(4)", "ReverseTime()")),
        Case("bair", "ToFloat(), InjectAction()"),
        *(Case("flying-chairs", each) for each in ("StackPair()", "ScaleFlow(20)")),
        Case("flying-chairs", "RandomRotation(11, relative=5)"),
    ]


def without_a_case(found: list[Case]) -> list[str]:
    """Return the built-in formats and transforms that none of the cases uses."""
    used = {case.dataset.partition(".")[0] for case in found}
    steps = " ".join(f" {case.pipeline}" for case in found)
    transforms = (name for name in T.__all__ if name != "Transform")
    return [
        *(each.name for each in FORMATS if each.name not in used),
        *(name for name in transforms if f" {name}(" not in steps),
    ]
