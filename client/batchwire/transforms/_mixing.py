"""RandomErasing, MixUp and CutMix: cheap augmentations that usually follow `Normalize`.

At the end of a pipeline, they run in the client.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from batchwire._shared import checks
from batchwire.transforms._base import Transform, omitted_at_default
from batchwire.transforms._geometry import interval_from_0


@dataclass(frozen=True)
class RandomErasing(Transform):
    """With probability `p`, overwrite a random rectangle of the image.

    `scale` is the range of the rectangle's area, as a fraction of the image's, and `ratio` is the
    range of its aspect ratio. `value` is one number, one per channel, or "random" for standard
    normal noise, which needs a float image. `inplace` is accepted for compatibility with
    torchvision, and has no effect.
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | Literal["random"] = 0.0
    inplace: bool = omitted_at_default(False)

    def _checked(self) -> dict[str, Any]:
        checks.flag("inplace", self.inplace)
        return {
            "inplace": False,
            "p": checks.number("p", self.p, 0, 1),
            "scale": interval_from_0("scale", self.scale),
            "ratio": checks.interval("ratio", self.ratio),
            "value": self.value if self.value == "random" else checks.numbers("value", self.value),
        }


@dataclass(frozen=True)
class _Mix(Transform):
    """The arguments that MixUp and CutMix share."""

    alpha: float = 1.0
    num_classes: int | None = None
    _: KW_ONLY
    label_smoothing: float = omitted_at_default(0.0)

    def _checked(self) -> dict[str, Any]:
        classes = self.num_classes
        return {
            "alpha": checks.number("alpha", self.alpha, 0.001, 1000),
            "label_smoothing": checks.number("label_smoothing", self.label_smoothing, 0, 1),
            "num_classes": None
            if classes is None
            else checks.integer("num_classes", classes, 1, 10**6),
        }


@dataclass(frozen=True)
class MixUp(_Mix):
    """Blend each image of a batch, and its label, with the previous one.

    The weight is drawn from Beta(`alpha`, `alpha`), once per batch. `label` becomes float32 class
    probabilities of shape (B, num_classes). `num_classes` defaults to the dataset's, if that is
    known. As in timm, `label_smoothing` spreads that share of each label evenly over all classes.
    It must be among the last steps, after `ToFloat` or `Normalize`.
    """


@dataclass(frozen=True)
class CutMix(_Mix):
    """Paste a random rectangle from the previous image of the batch into each image.

    The rectangle's share of the area is drawn from Beta(`alpha`, `alpha`), once per batch. `label`
    becomes float32 class probabilities of shape (B, num_classes), weighted by area. `num_classes`
    and `label_smoothing` are as for `MixUp`. It must be among the last steps.
    """
