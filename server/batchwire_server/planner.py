"""Checking a job against its source, and cutting its pipeline into the server's part and the tail.

The server plans to refuse a bad job early. Each worker plans again, and gets the same plan.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwire._fields import Field, Schema
from batchwire._tail import TAIL_TRANSFORMS
from batchwire._text import unknown_name
from batchwire.transforms import Transform
from batchwire.transforms._base import build
from batchwire_server.errors import OverLimit, Refused
from batchwire_server.limits import MAX_TRANSFORMS
from batchwire_server.sources import Source
from batchwire_server.transforms import Stage, Step, plan_step

ON_REQUEST = {"index": Field("int64"), "key": Field("str")}
IS_REAL = "is_real"
_GROUP_BYTES = 1 << 20  # samples are transformed together while they fit the CPU's cache


@dataclass(frozen=True)
class Recipe:
    """The part of a job that decides its plan."""

    options_json: str = ""
    transforms: tuple[tuple[str, str], ...] = ()
    """Names, and arguments as JSON."""
    fields: tuple[str, ...] = ()
    ragged: tuple[str, ...] = ()
    limit: int = 0
    mark_real: bool = False
    client_runs_tail: bool = False


@dataclass(frozen=True)
class PlannedStep:
    slot: int
    """Its place in the pipeline, which keeps its draws apart from other steps'."""
    name: str
    step: Step


@dataclass(frozen=True)
class Plan:
    source: Source
    samples: int
    read: frozenset[str]
    steps: Sequence[PlannedStep]
    schema: Schema
    """What is sent, in order."""
    ragged: frozenset[str]
    tail_length: int
    group_size: int
    """How many samples go through the steps at once."""


def sample_bytes(field: Field) -> int | None:
    """None if it varies."""
    if field.dtype == "str" or None in field.shape:
        return None
    return math.prod(length or 0 for length in field.shape) * np.dtype(field.dtype).itemsize


def _json_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} are not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} must be a JSON object")
    return value


def apply_options(source: Source, options_json: str) -> Source:
    try:
        return source.with_options(_json_object(options_json, "options"))
    except ValueError as error:
        raise Refused(str(error)) from None


def make_plan(source: Source, recipe: Recipe) -> Plan:
    source = apply_options(source, recipe.options_json)
    specs = _build_transforms(recipe)
    stages = [Stage(source, source.schema)]
    steps = []
    for slot, spec in enumerate(specs):
        try:
            steps.append(PlannedStep(slot, spec.name, plan_step(spec, stages[-1])))
        except ValueError as error:
            raise Refused(f"{spec.name} (transform {slot + 1}) cannot work: {error}") from None
        stages.append(steps[-1].step.after)

    cut = len(specs)
    while recipe.client_runs_tail and cut and isinstance(specs[cut - 1], TAIL_TRANSFORMS):
        cut -= 1
    schema = _choose_fields(stages[cut].schema, recipe)
    kept = [each for each in steps[:cut] if not schema.keys().isdisjoint(each.step.changes)]
    return Plan(
        source=source,
        samples=min(len(source), recipe.limit or len(source)),
        read=frozenset(schema.keys() & source.schema.keys()),
        steps=kept,
        schema=schema,
        ragged=frozenset(name for name in recipe.ragged if schema[name].dtype != "str"),
        tail_length=len(specs) - cut,
        group_size=_group_size(stages[: cut + 1], set(schema)),
    )


def _build_transforms(recipe: Recipe) -> list[Transform]:
    if len(recipe.transforms) > MAX_TRANSFORMS:
        raise OverLimit(f"{len(recipe.transforms)} transforms; the limit is {MAX_TRANSFORMS}")
    try:
        return [build(name, _json_object(text, "arguments")) for name, text in recipe.transforms]
    except ValueError as error:
        raise Refused(str(error)) from None


def _choose_fields(produced: Schema, recipe: Recipe) -> Schema:
    marks = {IS_REAL: Field("bool")} if recipe.mark_real else {}
    available = {**ON_REQUEST, **produced, **marks}
    chosen: Schema = {}
    for name in recipe.fields or produced:
        if name not in available:
            raise Refused(unknown_name("field", name, {**produced, **available}))
        if name in chosen:
            raise Refused(f"fields names {name!r} twice")
        chosen[name] = available[name]
    for name in recipe.ragged:
        if name not in chosen:
            raise Refused(f"ragged: {unknown_name('field', name, chosen)}")
    return {**chosen, **marks}


def _group_size(stages: Sequence[Stage], used: set[str]) -> int:
    largest = 1
    for stage in stages:
        sizes = [sample_bytes(field) for name, field in stage.schema.items() if name in used]
        if None in sizes:
            return 1
        largest = max(largest, sum(size or 0 for size in sizes))
    return max(1, _GROUP_BYTES // largest)
