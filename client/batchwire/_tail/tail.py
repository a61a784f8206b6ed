"""The steps at the end of a pipeline that run in the client, on NumPy arrays or torch tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from batchwire._core.codec import Allocate, Batch
from batchwire._core.draws import Draws
from batchwire._core.fields import Schema
from batchwire._tail.conversion import CONVERSIONS, conversions, widened
from batchwire._tail.mixing import Erasing, Mixing, is_mixing
from batchwire.transforms import RandomErasing, Transform


def is_tail(step: Transform) -> bool:
    return isinstance(step, (*CONVERSIONS, RandomErasing)) or is_mixing(step)


class Tail:
    """Raises ValueError if a step does not fit the fields."""

    def __init__(
        self,
        schema: Schema,
        steps: Sequence[Transform],
        first_slot: int,
        seed: int,
        allocate: Allocate = np.empty,
    ) -> None:
        self._seed, self._allocate = seed, allocate
        self._widened = [name for name, field in schema.items() if field.widens]
        self._parts: list[tuple[int, Callable[[Batch, Draws], None]]] = []
        self.schema = dict(schema)
        numbered = enumerate(steps, first_slot)
        for converts, run in groupby(numbered, lambda pair: isinstance(pair[1], CONVERSIONS)):
            if converts:
                self._add_conversions([step for _, step in run])
                continue
            for slot, step in run:
                part = (
                    Erasing(step, self.schema)
                    if isinstance(step, RandomErasing)
                    else Mixing(step, self.schema)
                )
                self._parts.append((slot, part))
                self.schema = part.schema

    def _add_conversions(self, steps: Sequence[Transform]) -> None:
        fused = conversions(self.schema, steps)

        def convert(batch: Batch, draws: Draws) -> None:
            for name, each in fused.items():
                if isinstance(batch[name], list):
                    batch[name] = [each(sample[None])[0] for sample in batch[name]]
                else:
                    batch[name] = each(batch[name], self._allocate)

        self._parts.append((0, convert))
        self.schema.update({name: each.field for name, each in fused.items()})

    def __call__(self, batch: Batch, start: int, count: int) -> Batch:
        for name in self._widened:
            value = batch[name]
            batch[name] = list(map(widened, value)) if isinstance(value, list) else widened(value)
        for slot, part in self._parts:
            part(
                batch, Draws(self._seed, slot, np.arange(count, dtype=np.uint64) + np.uint64(start))
            )
        return batch
