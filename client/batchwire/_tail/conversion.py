"""The steps that widen or reorder pixels. They run in the client when they end a pipeline.

The server calls this same code when they come earlier, so the bytes do not depend on the place.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from batchwire._core.codec import Allocate
from batchwire._core.fields import Field, Schema
from batchwire.transforms import ChannelsFirst, Normalize, ToFloat, Transform

CONVERSIONS = (ToFloat, Normalize, ChannelsFirst)
_BLOCK_VALUES = 1 << 17  # a block stays in the CPU's cache through all the operations

_IN_PLACE: dict[np.ufunc, Any] = {
    np.multiply: operator.imul,
    np.subtract: operator.isub,
    np.divide: operator.itruediv,
}


def placed_like(pixels: Any, values: NDArray[Any]) -> Any:
    """`values` in the library, and on the device, of `pixels`."""
    if isinstance(pixels, np.ndarray):
        return values
    return sys.modules["torch"].from_numpy(np.ascontiguousarray(values)).to(pixels.device)


def widened(values: Any) -> Any:
    return values.astype(np.int64) if isinstance(values, np.ndarray) else values.long()


class Conversion:
    """Several tail steps for one field, done in a single sweep over its memory.

    Raises ValueError if a step does not fit the field.
    """

    def __init__(self, name: str, field: Field, steps: Sequence[Transform]) -> None:
        self._name = name
        self.field = field
        """The field after the steps."""
        self._transposes = False
        self._operations: list[tuple[np.ufunc, NDArray[np.float32]]] = []
        for step in steps:
            if isinstance(step, ToFloat):
                self._to_float(step)
            elif isinstance(step, Normalize):
                self._normalize(step)
            else:
                self._channels_first()

    @property
    def _is_wide_integer(self) -> bool:
        return "int" in self.field.dtype and bool(self.field.range and self.field.range[1] > 255)

    def _append(self, operation: np.ufunc, values: Sequence[float]) -> None:
        self._operations.append((operation, np.array(values, np.float32)))
        bounds = self.field.range
        if bounds is not None:
            ends = operation.outer(bounds, values)
            bounds = (float(ends.min()), float(ends.max()))
        self.field = replace(self.field, dtype="float32", range=bounds)

    def _to_float(self, step: ToFloat) -> None:
        bounds = self.field.range
        is_scaled = self.field.dtype.startswith("float") and bounds and bounds[1] < 16
        if is_scaled and step == ToFloat():
            raise ValueError(
                f"{self._name!r} is already {self.field}, and would be divided by 255 again. "
                "Remove this step."
            )
        if step == ToFloat() and bounds and bounds[1] > 255:
            example = (
                f"1 / {bounds[1]:.0f} for the type's whole range, or "
                if self._is_wide_integer
                else ""
            )
            raise ValueError(
                f"it divides by 255, but {self._name!r} is {self.field}. Give the scale that fits "
                f"the data: {example}1 to keep the values."
            )
        self._append(np.multiply, [step.scale])

    def _normalize(self, step: Normalize) -> None:
        if step.mean is None:
            raise ValueError("it needs a mean and std here")
        mean, std = (cast(Sequence[float], values) for values in (step.mean, step.std))
        channels = self.field.channels
        for argument, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                raise ValueError(
                    f"{argument} has {len(values)} values, but {self._name!r} has "
                    f"{channels or 'a varying number of'} channel(s)"
                )
        if self.field.dtype == "uint8":
            if max(*mean, *std) > 1:
                raise ValueError(
                    "uint8 pixels are scaled to 0..1 first, so mean and std cannot be above 1. "
                    "Divide them by 255, or put ToFloat(scale=1) before this step."
                )
            self._to_float(ToFloat())
        elif self._is_wide_integer and 0 < max(mean) < 1 and max(std) < 1:
            raise ValueError(
                f"mean and std seem to be for 0..1, but {self._name!r} is {self.field}. Give them "
                "in its own units, or put ToFloat with a scale before this step."
            )
        self._append(np.subtract, mean)
        self._append(np.divide, std)

    def _channels_first(self) -> None:
        if self.field.channels_first:
            raise ValueError(f"{self._name!r} already has its channels first")
        *frames, height, width, channels = self.field.shape
        shape = (*frames, channels, height, width)
        self.field = replace(self.field, shape=shape, channels_first=True)
        self._transposes = True

    def of_batch(self, values: Any, allocate: Allocate) -> Any:
        """Convert stacked samples, or a list of them."""
        if isinstance(values, list):
            return [self(sample[None])[0] for sample in values]
        return self(values, allocate)

    def __call__(self, pixels: Any, allocate: Allocate = np.empty) -> Any:
        """Convert samples stacked along the first axis."""
        if self._transposes:
            pixels = pixels.swapaxes(-1, -2).swapaxes(-2, -3)
        if isinstance(pixels, np.ndarray):
            result = allocate(pixels.shape, self.field.dtype)
            block = max(1, _BLOCK_VALUES // max(1, result[0].size))
        else:
            dtype = getattr(sys.modules["torch"], self.field.dtype)
            result, block = pixels.new_empty(pixels.shape, dtype=dtype), len(pixels)
        operations = [
            (_IN_PLACE[operation], placed_like(result, self._spread(values, result)))
            for operation, values in self._operations
        ]
        for start in range(0, len(result), block):
            part = result[start : start + block]
            part[...] = pixels[start : start + block]
            for operation, values in operations:
                operation(part, values)
        return result

    def _spread(self, values: NDArray[np.float32], result: NDArray[Any]) -> NDArray[np.float32]:
        if len(values) == 1:
            return values
        if self.field.channels_first:
            return values[:, None, None]
        # A whole row of values lets NumPy loop over rows, not over three channels at a time.
        return np.tile(values, (result.shape[-2], 1))


def _changes(step: Transform, field: Field) -> bool:
    if not isinstance(step, ChannelsFirst):
        return field.traits.intensities
    # A stack of heat maps may be stored with its channels first, beside an image that is not.
    return field.traits.channels or (field.has_channels and not field.channels_first)


def conversions(schema: Schema, steps: Sequence[Transform]) -> dict[str, Conversion]:
    """What the steps do to each field that they touch."""
    return {
        name: Conversion(name, field, fitting)
        for name, field in schema.items()
        if (fitting := [step for step in steps if _changes(step, field)])
    }
