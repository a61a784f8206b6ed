"""RandomErasing, MixUp and CutMix. They work in place, on NumPy arrays or torch tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwire._shared.draws import Draws, beta, normal
from batchwire._shared.fields import Field, Geometry, Schema
from batchwire._shared.wire.codec import Batch
from batchwire._tail.conversion import can_hold, on_device_of
from batchwire.transforms import CutMix, MixUp, RandomApply, RandomChoice, RandomErasing, Transform

_ERASING_ATTEMPTS = 10
_MIX_DRAWS = 128  # Most of these are for the rejection sampling in `beta`.


def is_mixup_or_erasing(step: Transform) -> bool:
    """Return True for MixUp, CutMix, and a RandomApply or RandomChoice that holds only those."""
    if isinstance(step, RandomApply | RandomChoice):
        return bool(step.transforms) and all(isinstance(s, MixUp | CutMix) for s in step.transforms)
    return isinstance(step, MixUp | CutMix)


def _pictures(schema: Schema) -> Schema:
    return {name: field for name, field in schema.items() if field.traits.is_picture}


def _size_of(pixels: Any, field: Field) -> tuple[int, int]:
    height, width = pixels.shape[-2:] if field.channels_first else pixels.shape[-3:-1]
    return height, width


def _window(field: Field, rows: slice, columns: slice) -> tuple[Any, ...]:
    return (..., rows, columns) if field.channels_first else (..., rows, columns, slice(None))


class ErasingStep:
    """The implementation of RandomErasing. Calling it changes a batch's pictures in place.

    Creating it raises ValueError if the step's `value` does not fit one of the pictures.
    """

    def __init__(self, step: RandomErasing, schema: Schema) -> None:
        self._step, self.schema, self.fields = step, schema, _pictures(schema)
        for name, field in self.fields.items():
            if step.value == "random":
                fits = field.dtype.startswith("float")
            else:
                values = np.array(step.value)
                fits = len(values) in (1, field.channels) and can_hold(field, values)
            if not fits:
                raise ValueError(f"value {step.value!r} does not fit {name!r}, which is {field}")

    def __call__(self, batch: Batch, draws: Draws) -> None:
        numbers = draws.uniform(4 + 2 * _ERASING_ATTEMPTS)
        for row in np.flatnonzero(numbers[:, 0] < self._step.p).tolist():
            for name in self.fields.keys() & batch.keys():
                self._erase(batch[name][row], self.fields[name], numbers[row].tolist())

    def _erase(self, pixels: Any, field: Field, draws: Sequence[float]) -> None:
        """Erase one rectangle of one picture, unless no attempt finds a rectangle that fits.

        Draw 0 has already decided to erase. Draws 1 and 2 place the rectangle, draw 3 seeds the
        noise, and each attempt takes two more for the area and the aspect ratio.
        """
        (low, high), (min_ratio, max_ratio) = self._step.scale, self._step.ratio
        height, width = _size_of(pixels, field)
        for attempt in range(2, 2 + _ERASING_ATTEMPTS):
            area = height * width * (low + (high - low) * draws[2 * attempt])
            ratio = min_ratio * (max_ratio / min_ratio) ** draws[2 * attempt + 1]
            rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if rows < height and columns < width:
                top = int(draws[1] * (height - rows + 1))
                left = int(draws[2] * (width - columns + 1))
                window = _window(field, slice(top, top + rows), slice(left, left + columns))
                if self._step.value == "random":
                    values = normal(int(draws[3] * 2**53), (rows, columns, field.channels or 1))
                else:
                    values = np.array(self._step.value, ndmin=3)
                values = values.transpose(2, 0, 1) if field.channels_first else values
                pixels[window] = on_device_of(pixels, values.astype(field.dtype))
                return


class MixUpStep:
    """The implementation of MixUp and CutMix, or of a random choice among them.

    Calling it changes a batch in place. The random choices are made once for the whole batch. Each
    sample is mixed with the one before it, and the first with the last. Rows that `is_real` marks
    as false take no part. `schema` describes the batch afterwards, in which `label` holds class
    probabilities.
    """

    def __init__(self, step: Transform, schema: Schema) -> None:
        self._branches: list[tuple[float, Any]] = [(1, [step])]
        if isinstance(step, RandomApply | RandomChoice):
            self._branches = step.branches()
        self._fields, self.schema = _pictures(schema), dict(schema)
        mixers: list[Any] = [mixer for _, branch in self._branches for mixer in branch]
        blends = any(isinstance(mixer, MixUp) for mixer in mixers)
        for name, field in schema.items():
            if field.traits.geometry not in (Geometry.STAYS, Geometry.BLENDED):
                raise ValueError(f"it cannot mix {name!r}, which would no longer fit the images")
            if blends and name in self._fields and not field.dtype.startswith("float"):
                raise ValueError(f"{name!r} is {field}; put MixUp after ToFloat or Normalize")
        self._classes = max(mixer.num_classes or 0 for mixer in mixers)
        self._smoothing = mixers[0].label_smoothing
        if any(mixer.label_smoothing != self._smoothing for mixer in mixers):
            raise ValueError("its MixUp and CutMix must have the same label_smoothing")
        if label := schema.get("label"):
            if label.shape or not label.dtype.startswith("int"):
                raise ValueError(f"'label' must be one integer, but is {label}")
            known = int(label.range[1]) + 1 if label.range else 0
            self._classes = self._classes or known
            if not self._classes or self._classes < known:
                raise ValueError(
                    f"give num_classes, of at least {known or 'the largest label + 1'}"
                )
            self.schema["label"] = Field("float32", (self._classes,), range=(0, 1))

    def __call__(self, batch: Batch, draws: Draws) -> None:
        numbers = draws.for_first().uniform(_MIX_DRAWS)[0].tolist()
        count = len(next(iter(batch.values())))
        real = list(range(count))
        if "is_real" in batch:
            real = [row for row, is_real in enumerate(batch["is_real"].tolist()) if is_real]
        partners = real[-1:] + real[:-1]
        labels = np.zeros((count, 0))
        if "label" in batch:
            labels = self._one_hot(batch["label"].tolist())
        ends = np.cumsum([chance for chance, _ in self._branches])
        chosen = min(int(ends.searchsorted(numbers[0], "right")), len(ends) - 1)
        mixers = self._branches[chosen][1] if len(real) > 1 else ()
        for number, mixer in enumerate(mixers):
            own = draws.for_first().within(number).uniform(_MIX_DRAWS)[0].tolist()
            kept = share = beta(mixer.alpha, own[2:])
            for name, field in self._fields.items():
                mix = _blend if isinstance(mixer, MixUp) else _paste
                kept = mix(batch[name], field, real, share, own)
            labels[real] = labels[real] * np.float32(kept) + labels[partners] * np.float32(1 - kept)
        if "label" in batch:
            batch["label"] = on_device_of(batch["label"], labels)

    def _one_hot(self, labels: list[int]) -> Any:
        if min(labels) < 0 or max(labels) >= self._classes:
            raise ValueError(
                f"MixUp and CutMix need labels from 0 to {self._classes - 1}, got {labels}"
            )
        other = self._smoothing / self._classes
        rows = np.full((len(labels), self._classes), other, np.float32)
        rows[np.arange(len(labels)), labels] = 1 - self._smoothing + other
        return rows


def _blend(pixels: Any, field: Field, rows: list[int], share: float, draws: list[float]) -> float:
    """Apply MixUp in place, and return `share`, the weight that each image keeps.

    It works row by row, so that the data stays in the CPU's cache.
    """
    partner = pixels[rows[-1]] * (1 - share)
    for row in rows:
        following = pixels[row] * (1 - share)
        pixels[row] *= share
        pixels[row] += partner
        partner = following
    return share


def _paste(pixels: Any, field: Field, rows: list[int], share: float, draws: list[float]) -> float:
    """Apply CutMix in place, and return the fraction of each image that was not overwritten."""
    sides, size = [], _size_of(pixels, field)
    for length, draw in zip(size, draws, strict=False):
        centre, half = int(draw * length), int(0.5 * math.sqrt(1 - share) * length)
        sides.append(slice(max(0, centre - half), min(length, centre + half)))
    window = pixels[_window(field, *sides)]
    window[rows] = window[rows[-1:] + rows[:-1]]
    return 1 - math.prod(side.stop - side.start for side in sides) / math.prod(size)
