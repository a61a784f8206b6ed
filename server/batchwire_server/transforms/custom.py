"""The operator's own transforms and collate functions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from batchwire import transforms as T
from batchwire._core.draws import Draws
from batchwire._core.fields import Collation, Field, Schema
from batchwire._core.text import unknown_name
from batchwire_server.core import user_code
from batchwire_server.core.arrays import Samples
from batchwire_server.sources.samples import Sample, conform, observe, plain_sample
from batchwire_server.transforms.base import Step, implements
from batchwire_server.transforms.custom_fields import fields_given
from batchwire_server.transforms.refusals import explain
from batchwire_server.transforms.stage import Outline, Stage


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


def given_to_function(before: Stage) -> Schema:
    """Its fields, less those that no longer fit the image and that the job leaves out."""
    wanted = before.facts.wanted or before.schema
    if causes := {name: cause for name, cause in before.refused.items() if name in wanted}:
        others = [name for name in wanted if name not in causes]
        raise ValueError(explain(before.facts, before.schema, causes, others))
    return {name: field for name, field in before.schema.items() if name not in before.refused}


def withheld(spec: T.Custom, before: Stage) -> list[str]:
    """A note on each field that the function is not given."""
    return [
        f"{spec.function} is not given {name!r}: {cause.value.format('it')}"
        for name, cause in before.refused.items()
    ]


def outline(spec: T.Custom, before: Stage, probes: Sequence[Samples], draws: Draws) -> Outline:
    known = user_code.call(user_code.registered, before.facts.code)
    if spec.function not in known:
        raise ValueError(unknown_name("function", spec.function, sorted(known)))
    _, collates, deterministic, kinds = known[spec.function]
    samples, given = list(map(own_sample, probes)), given_to_function(before)
    if collates:
        batch = _run(spec, before.facts.code, samples, draws)
        return Outline(tuple(_collated_fields(batch, given).items()), True, False)
    results = [plain_sample(_run(spec, before.facts.code, each, draws)) for each in samples]
    schema = fields_given(spec.function, observe(results), given, kinds)
    for name, field in given.items():  # a label still has its range
        if not field.shape and schema.get(name) == replace(field, range=None):
            same = all(
                np.array_equal(r.get(name, ()), p[name][0])
                for r, p in zip(results, probes, strict=True)
            )
            schema[name] = field if same else schema[name]
    return Outline(tuple(schema.items()), False, deterministic)


def _collated_fields(batch: Mapping[str, Any], given: Schema) -> Schema:
    schema: Schema = {}
    for name, value in batch.items():
        if not isinstance(value, list):
            array = plain_sample({name: value})[name]
            schema[name] = Field(array.dtype.name, (None,) * max(1, array.ndim), "collated")
    lists = {name: value for name, value in batch.items() if name not in schema}
    rows = [dict(zip(lists, row, strict=False)) for row in zip(*lists.values(), strict=False)]
    kept = (Collation.STACKED, Collation.LISTED)
    stacked = {n: f for n, f in given.items() if f.traits.collation in kept}
    schema |= fields_given("", observe(list(map(plain_sample, rows))), stacked, {})
    return {**{name: schema[name] for name in batch if name in schema}, **schema}


@implements(T.Custom)
def custom(spec: T.Custom, before: Stage) -> Step:
    assert before.outline is not None
    schema, code, given = dict(before.outline.fields), before.facts.code, given_to_function(before)

    def apply(samples: Samples, draws: Draws) -> Samples:
        sample = own_sample({name: samples[name] for name in given})
        return conform(plain_sample(_run(spec, code, sample, draws)), schema)

    def collate(samples: list[Sample], draws: Draws) -> list[Samples]:
        """Groups to write in turn: a list gives one per sample, and an array goes whole."""
        groups = []
        batch = _run(spec, code, [{n: each[n] for n in given} for each in samples], draws)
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

    is_padded = any(field.traits.collation is Collation.PADDED for field in schema.values())
    after = Stage(
        schema,
        before.facts,
        flow_is_scaled=before.flow_is_scaled,
        sort_length_unit=before.sort_length_unit if is_padded else None,
    )
    return Step(
        apply,
        after,
        changes=schema,
        needs=dict.fromkeys(schema, tuple(given)),
        notes=withheld(spec, before),
        collate=collate if before.outline.collates else None,
        deterministic=before.outline.deterministic,
        disk_cacheable=False,  # what the operator's code reads cannot be watched
        one_at_a_time=True,
    )
