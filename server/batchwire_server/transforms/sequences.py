"""Padding sequences, such as token ids, to the longest of their batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire import transforms as T
from batchwire._core.draws import Draws
from batchwire._core.fields import Collation, Field, Schema
from batchwire._core.text import unknown_name
from batchwire_server.core.arrays import Samples
from batchwire_server.transforms.base import Step, Values, implements
from batchwire_server.transforms.stage import Stage

_MASK, _IGNORED = "attention_mask", -100
_TARGETS = ("labels", "target")
_INPUTS = ("input_ids", "input_features", "input_values", "input")


def _sequences(before: Stage) -> Schema:
    found = {
        name: field
        for name, field in before.schema.items()
        if None in field.shape
        and not (field.traits.is_on_grid and field.shape.count(None) > 1)
        and field.traits.collation in (Collation.STACKED, Collation.PADDED)
    }
    if not found:
        raise ValueError(f"none of {', '.join(before.schema)} is a sequence whose length varies")
    return found


def _holding(name: str, field: Field, fill: float) -> Field:
    """The field, with room for the fill."""
    if np.dtype(field.dtype).kind in "fc":
        return replace(field, range=None)
    least, most = (0, 1) if field.dtype == "bool" else _limits(field.dtype)
    if fill != int(fill) or abs(fill) >= 1 << 63:
        raise ValueError(f"{name!r} holds whole numbers, so it cannot be filled with {fill}")
    if least <= fill <= most:
        return replace(field, range=None)
    return replace(field, dtype="int64", range=None, widens=False)


def _limits(dtype: str) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _masked(sequences: Schema, before: Stage) -> str | None:
    """The field whose padding the mask shows: the model's input, if its long axis is known."""
    wanted = [name for name in before.facts.wanted if name in sequences]
    delivered = wanted or [name for name in sequences if name not in before.on_request]
    names = delivered or list(sequences)
    name = min(names, key=lambda name: (name not in _INPUTS, name in _TARGETS))
    return name if sequences[name].shape.count(None) == 1 else None


def _padded(
    spec: T.PadToLongest, samples: Sequence[Any], field: Field, fill: float
) -> NDArray[Any]:
    shape = np.max([sample.shape for sample in samples], 0).tolist()
    if field.shape.count(None) == 1:
        axis = field.shape.index(None)
        shape[axis] += -shape[axis] % spec.multiple
    batch = np.full((len(samples), *shape), fill, field.dtype)
    for row, sample in zip(batch, samples, strict=True):
        if spec.side == "right":
            window = [slice(own) for own in sample.shape]
        else:
            window = [
                slice(most - own, None) for most, own in zip(shape, sample.shape, strict=True)
            ]
        row[tuple(window)] = sample
    return batch


@implements(T.PadToLongest, values=Values.KEPT)
def pad_to_longest(spec: T.PadToLongest, before: Stage) -> Step:
    sequences, given = _sequences(before), dict(spec.fill)
    for name in given:
        if name not in sequences:
            raise ValueError(f"fill: {unknown_name('sequence', name, sequences)}")
    fills: dict[str, float] = {
        name: given.get(name, _IGNORED if name in _TARGETS and "int" in field.dtype else 0)
        for name, field in sequences.items()
    }
    fields = {name: _holding(name, field, fills[name]) for name, field in sequences.items()}
    masked = None if _MASK in before.schema else _masked(sequences, before)
    if masked:
        fields[_MASK] = Field("uint8", (None,), range=(0, 1), widens=True)

    def collate(samples: list[dict[str, Any]], draws: Draws) -> list[Samples]:
        padded = {
            name: _padded(spec, [each[name] for each in samples], fields[name], fills[name])
            for name in sequences.keys() & samples[0].keys()
        }
        if masked and masked in padded:
            axis = fields[masked].shape.index(None)
            ones = [np.ones(each[masked].shape[axis], np.uint8) for each in samples]
            padded[_MASK] = _padded(spec, ones, fields[_MASK], 0)
        others = [
            {
                name: [value] if isinstance(value, str) else np.asarray(value)[None]
                for name, value in each.items()
                if name not in padded
            }
            for each in samples
        ]
        return [padded, *others]

    return Step(
        lambda samples, draws: {},
        before.with_fields(fields),
        changes=fields,
        needs={_MASK: [masked]} if masked else {},
        collate=collate,
        one_at_a_time=True,
    )
