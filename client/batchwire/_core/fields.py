"""What is known about a field before any sample is read."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from batchwire.v1 import batchwire_pb2 as pb

DTYPE_NAMES: dict[int, str] = {
    code: name.removeprefix("DTYPE_").lower() for name, code in pb.DType.items() if code
}
PICTURE_KINDS = ("image", "clip")
VALUE_KINDS = (*PICTURE_KINDS, "patches", "tensor")
CHANNEL_KINDS = (*PICTURE_KINDS, "patches", "flow")


def dtype_code(dtype: str) -> str:
    return f"DTYPE_{dtype.upper()}"


@dataclass(frozen=True)
class Field:
    """One named part of every sample."""

    dtype: str
    """A NumPy dtype's name, or "str"."""
    shape: tuple[int | None, ...] = ()
    """Of one sample; None marks an axis whose length varies."""
    kind: str = "plain"
    """How transforms treat it."""
    range: tuple[float, float] | None = None
    """Least and greatest possible value, where known."""
    channels_first: bool = False
    widens: bool = False
    """It crosses the wire as `dtype`, and reaches the trainer as int64."""

    @property
    def channels(self) -> int | None:
        if self.kind not in CHANNEL_KINDS:
            return 1
        return self.shape[-3 if self.channels_first else -1]

    @property
    def sample_bytes(self) -> int | None:
        """None if it varies."""
        if self.dtype == "str" or None in self.shape:
            return None
        return math.prod(length or 0 for length in self.shape) * np.dtype(self.dtype).itemsize

    def __str__(self) -> str:
        axes = ", ".join("?" if length is None else str(length) for length in self.shape)
        values = f" {self.range[0]:g}..{self.range[1]:g}" if self.range else ""
        return f"{self.dtype} ({axes}){values}" + ", widened to int64" * self.widens


Schema = dict[str, Field]


def schema_to_wire(schema: Schema) -> list[pb.Field]:
    return [
        pb.Field(
            name=name,
            kind=field.kind,
            dtype=dtype_code(field.dtype),
            shape=[-1 if length is None else length for length in field.shape],
            range=field.range,
            channels_first=field.channels_first,
            widens=field.widens,
        )
        for name, field in schema.items()
    ]


def schema_from_wire(fields: list[pb.Field]) -> Schema:
    return {
        field.name: Field(
            dtype=DTYPE_NAMES.get(field.dtype, "unknown"),
            shape=tuple(None if length < 0 else length for length in field.shape),
            kind=field.kind,
            range=(field.range[0], field.range[1]) if len(field.range) == 2 else None,
            channels_first=field.channels_first,
            widens=field.widens,
        )
        for field in fields
    }
