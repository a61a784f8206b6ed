"""The operator's own transforms and collate functions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from batchwire import transforms as T
from batchwire._core.draws import Draws
from batchwire._core.fields import Field, Schema
from batchwire._core.text import unknown_name
from batchwire_server.core import user_code
from batchwire_server.core.arrays import Samples
from batchwire_server.sources.inference import Sample, conform, infer_schema, plain_sample
from batchwire_server.transforms.base import Stage, Step, implements


class Outline(NamedTuple):
    """What a function gives, found by trying it in a process of its own."""

    fields: tuple[tuple[str, Field], ...]
    collates: bool
    deterministic: bool


def own_sample(samples: Samples) -> Sample:
    """The one sample of a group, as copies that the user's code may change."""
    return {
        name: values[0] if isinstance(values[0], str) else np.array(values[0])[()]
        for name, values in samples.items()
    }


def _run(spec: T.Custom, code: user_code.Code, given: Any, draws: Draws) -> Mapping[str, Any]:
    function = user_code.registered(code)[spec.function].function
    user_code.seed_everything(int(draws.uniform(1)[0, 0] * 2**53))
    result = user_code.call(function, given, **spec.values)
    if not isinstance(result, Mapping):
        raise user_code.UserError(
            f"{spec.function} must return a dict, not {type(result).__name__}"
        )
    return result


def outline(spec: T.Custom, before: Stage, probes: Sequence[Samples], draws: Draws) -> Outline:
    known = user_code.call(user_code.registered, before.source.code)
    if spec.function not in known:
        raise ValueError(unknown_name("function", spec.function, sorted(known)))
    _, collates, deterministic, _ = known[spec.function]
    samples = list(map(own_sample, probes))
    if collates:
        schema: Schema = {}
        for name, value in _run(spec, before.source.code, samples, draws).items():
            if isinstance(value, list):
                schema |= infer_schema([plain_sample({name: each}) for each in value])
            else:
                array = plain_sample({name: value})[name]
                schema[name] = Field(array.dtype.name, (None,) * max(1, array.ndim), "collated")
        return Outline(tuple(schema.items()), True, False)
    results = [plain_sample(_run(spec, before.source.code, each, draws)) for each in samples]
    schema = infer_schema(results)
    for name, field in before.schema.items():  # a label is still a label
        if not field.shape and schema.get(name) == replace(field, range=None):
            same = all(
                np.array_equal(r[name], p[name][0]) for r, p in zip(results, probes, strict=True)
            )
            schema[name] = field if same else schema[name]
    return Outline(tuple(schema.items()), False, deterministic)


@implements(T.Custom)
def custom(spec: T.Custom, before: Stage) -> Step:
    if before.outline is None or before.nested:
        raise ValueError("Custom cannot be inside another transform; draw in the function instead")
    schema, code = dict(before.outline.fields), before.source.code
    if before.misplaced:
        raise ValueError(
            f"{before.misplaced[0]!r} no longer fits the image; move it in the function"
        )

    def apply(samples: Samples, draws: Draws) -> Samples:
        given = own_sample({name: samples[name] for name in before.schema})
        return conform(plain_sample(_run(spec, code, given, draws)), schema)

    def collate(samples: list[Sample], draws: Draws) -> list[Samples]:
        """Groups to write in turn: a list gives one per sample, and an array goes whole."""
        groups = []
        batch = _run(spec, code, [{n: each[n] for n in before.schema} for each in samples], draws)
        for name, field in schema.items():
            if field.kind == "collated":
                whole = {
                    key: np.atleast_1d(v) for key, v in plain_sample({name: batch[name]}).items()
                }
                groups.append(conform(whole, {name: field}))
            elif len(batch[name]) != len(samples):
                raise user_code.UserError(f"the list {name!r} must have an item for each sample")
            else:
                groups += [
                    conform(plain_sample({name: each}), {name: field}) for each in batch[name]
                ]
        return groups

    after = Stage(before.source, schema, one_at_a_time=True)
    needs = dict.fromkeys(schema, tuple(before.schema))
    if before.outline.collates:
        return Step(lambda samples, draws: {}, after, schema, needs, collate=collate)
    return Step(apply, after, schema, needs)
