"""Checking a job against its source, and cutting its pipeline into the server's part and the tail.

The server plans to refuse a bad job early. Each worker plans again, and gets the same plan.
"""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire import transforms as T
from batchwire._core.draws import Draws
from batchwire._core.fields import Field, Geometry, Schema
from batchwire._core.text import byte_size, unknown_name
from batchwire._tail.mixing import is_mixing
from batchwire._tail.tail import Tail, is_tail
from batchwire.transforms import Transform
from batchwire.transforms._base import build
from batchwire.transforms._containers import walk
from batchwire_server.core.limits import MAX_SAMPLE_BYTES, MAX_TRANSFORMS
from batchwire_server.decoders.jpeg_window import Box
from batchwire_server.errors import OverLimit, Refused
from batchwire_server.pipeline.collation import needs_whole_batch
from batchwire_server.pipeline.delivery import IS_REAL as IS_REAL
from batchwire_server.pipeline.delivery import Origins, check_deliverable, choose_fields, schema_of
from batchwire_server.sources import Source
from batchwire_server.sources.inference import with_kinds
from batchwire_server.sources.kinds import Undeclared
from batchwire_server.transforms import Stage, Step, plan_step
from batchwire_server.transforms.base import lies_on_image
from batchwire_server.transforms.custom import Outline
from batchwire_server.transforms.refusals import Cause

_FIXED = (
    *(T.Resize, T.CenterCrop, T.Pad, T.Grayscale, T.ToFloat, T.Normalize, T.ChannelsFirst),
    *(T.Spectrogram, T.ReshapePatch, T.InjectAction, T.StackPair, T.ScaleFlow),
)
_GROUP_BYTES = 1 << 20  # samples are transformed together while they fit the CPU's cache


@dataclass(frozen=True)
class Recipe:
    """The part of a job that decides its plan."""

    options_json: str = ""
    transforms: tuple[tuple[str, str], ...] = ()
    """Names, and arguments as JSON."""
    kinds: tuple[tuple[str, str], ...] = ()
    """What the trainer says that the source's fields are."""
    fields: tuple[str, ...] = ()
    ragged: tuple[str, ...] = ()
    mark_real: bool = False
    client_runs_tail: bool = False
    draft: bool = False
    outlines: tuple[tuple[int, Outline], ...] = ()
    """What the Custom step in each slot gives."""


@dataclass(frozen=True)
class PlannedStep:
    slot: int
    """Its place in the pipeline, which keeps its draws apart from other steps'."""
    name: str
    step: Step


@dataclass(frozen=True)
class Plan:
    source: Source
    read: frozenset[str]
    """The source's fields that are needed."""
    fixed: tuple[PlannedStep, ...]
    """The steps at the start that draw nothing, so that what they give can be cached."""
    random: tuple[PlannedStep, ...]
    """The first step that draws, and those after it."""
    batch: PlannedStep | None
    """A step that takes the whole batch."""
    schema: Schema
    """What is sent, in order."""
    origins: Origins
    extras: frozenset[str]
    """Those of its fields that come from neither the source nor a step."""
    ragged: frozenset[str]
    tail: tuple[tuple[str, str], ...]
    """The steps left to the client."""
    whole_batch: bool
    """Some field depends on the batch's other samples, so one worker must make all of them."""
    sort_length_unit: int | None
    """If set, a batch's rows go longest first, by their samples' lengths in units of this many."""
    cached: Schema
    """What is needed of a sample after `fixed`. Empty if it is not worth caching, or cannot be."""
    group_size: int
    """How many samples go through the steps at once."""

    @functools.cached_property
    def steps(self) -> tuple[PlannedStep, ...]:
        """All that the server runs."""
        return (*self.fixed, *self.random, *([self.batch] if self.batch else []))

    @property
    def window(self) -> Callable[[Draws, int, int], Box] | None:
        """The only part of a stored picture that the first step looks at."""
        return self.steps[0].step.window if self.steps else None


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
        source = source.with_options(_json_object(options_json, "options"))
    except ValueError as error:
        raise Refused(str(error)) from None
    if not len(source):
        raise Refused(
            f"the options {options_json or '{}'} leave no samples; try a shorter sequence_length"
        )
    return source


def source_for(source: Source, recipe: Recipe) -> Source:
    """Under the job's options and declarations."""
    try:
        return with_kinds(apply_options(source, recipe.options_json), dict(recipe.kinds))
    except ValueError as error:
        raise Refused(str(error)) from None


def plan_stages(
    source: Source,
    specs: Sequence[Transform],
    outlines: Mapping[int, Outline],
    mean: NDArray[np.float32] | None = None,
    wanted: Sequence[str] = (),
) -> tuple[list[Stage], list[PlannedStep]]:
    """The steps, and the stages before, between and after them."""
    mean = source.mean if mean is None else mean
    absent = dict.fromkeys(source.unservable, Cause.ABSENT)
    first = Stage(source, source.schema, mean, refused=absent, wanted=wanted)
    stages = [replace(first, one_at_a_time=source.one_at_a_time)]
    steps: list[PlannedStep] = []
    for slot, spec in enumerate(specs):
        with _blamed_on(spec, slot):
            if steps and steps[-1].step.collate:
                raise ValueError("a collate function must be the last step")
            step = plan_step(spec, replace(stages[-1], outline=outlines.get(slot)))
        _check_sizes(spec.name, step.after.schema)
        steps.append(PlannedStep(slot, getattr(spec, "function", spec.name), step))
        stages.append(replace(step.after, moved=True))
    return stages, steps


@contextlib.contextmanager
def _blamed_on(spec: Transform, slot: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise Refused(f"{spec.name} (transform {slot + 1}) cannot work: {error}") from None


def _check_tail(
    specs: Sequence[Transform], cut: int, before: Stage, origins: Origins, ragged: Sequence[str]
) -> None:
    """That the client can run these steps, and that every field sent can follow all steps."""
    sent, stage = schema_of(before, origins), before
    for slot, spec in enumerate(specs[cut:], cut):
        with _blamed_on(spec, slot):
            if is_mixing(spec):
                stage.pictures()
                if any(sent[name].traits.is_picture for name in ragged):
                    raise ValueError("it needs images of one size, not ragged ones")
                stage = stage.refusing(Cause.MIXED, lies_on_image)
            else:
                stage = plan_step(spec, stage).after
    check_deliverable(stage, origins)
    for slot, spec in enumerate(specs[cut:], cut):
        with _blamed_on(spec, slot):
            Tail(sent, specs[cut : slot + 1], cut, 0)


def _tail_start(specs: Sequence[Transform], recipe: Recipe) -> int:
    cut = len(specs)
    while recipe.client_runs_tail and cut and is_tail(specs[cut - 1]):
        cut -= 1
    return cut


def intensities(source: Source, recipe: Recipe) -> Schema:
    """The fields that a Normalize would find after the server's steps."""
    specs = build_transforms(recipe)
    steps = specs[: _tail_start(specs, recipe)]
    stages, _ = plan_stages(source_for(source, recipe), steps, dict(recipe.outlines))
    with _blamed_on(T.Normalize(), len(specs)):
        return stages[-1].having(lambda traits: traits.intensities)


def make_plan(source: Source, recipe: Recipe, mean: NDArray[np.float32] | None = None) -> Plan:
    """`mean` is a computed mean image, for a source that has none configured."""
    source = source_for(source, recipe)
    specs = build_transforms(recipe)
    if recipe.draft and specs and (side := _draft_side(specs[0], source.schema)):
        source = source.drafted(side)
    cut = _tail_start(specs, recipe)
    stages, steps = plan_stages(source, specs[:cut], dict(recipe.outlines), mean, recipe.fields)
    last = stages[cut]
    origins = choose_fields(last, recipe.fields, recipe.mark_real)
    schema = schema_of(last, origins)
    for name in recipe.ragged:
        if name not in schema:
            raise Refused(f"ragged: {unknown_name('field', name, schema)}")
    _check_tail(specs, cut, last, origins, recipe.ragged)
    ragged = frozenset(name for name in recipe.ragged if schema[name].dtype != "str")
    made = {origin for origin in origins.values() if origin is not None}
    kept, read, used = _trace_back(steps, made)
    first_random = next(
        (slot for slot in range(cut) if not _is_fixed(specs[slot], slot, recipe)), cut
    )
    _, needed, _ = _trace_back(steps[first_random:], made)
    cached = {name: field for name, field in stages[first_random].schema.items() if name in needed}
    is_worth_it = any(field.shape for field in cached.values()) and all(
        f.dtype != "str" for f in cached.values()
    )
    batch = kept.pop() if kept and kept[-1].step.collate else None
    return Plan(
        cached=cached if source.cacheable and is_worth_it else {},
        source=source,
        read=frozenset(read),
        fixed=tuple(planned for planned in kept if planned.slot < first_random),
        random=tuple(planned for planned in kept if planned.slot >= first_random),
        batch=batch,
        schema=schema,
        origins=origins,
        extras=frozenset(name for name, origin in origins.items() if origin is None),
        ragged=ragged,
        tail=recipe_steps(specs[cut:]),
        whole_batch=bool(last.longest_first or (steps and steps[-1].step.collate))
        or any(map(needs_whole_batch, schema.values())),
        sort_length_unit=last.longest_first or None,
        group_size=1
        if last.on_request or last.one_at_a_time
        else _group_size(stages[: cut + 1], used),
    )


def _is_fixed(spec: Transform, slot: int, recipe: Recipe) -> bool:
    if isinstance(spec, T.Custom):
        return dict(recipe.outlines)[slot].deterministic
    return isinstance(spec, _FIXED)


def _draft_side(first: Transform, schema: Schema) -> int:
    """The shortest side from which the first step never has to enlarge; 0 if it is no resize."""
    placed = [field for field in schema.values() if _has_a_place(field)]
    if len(placed) != 1 or not isinstance(first, T.Resize | T.RandomResizedCrop):
        return 0
    longest = int(np.max(first.size))
    if isinstance(first, T.Resize):
        return longest
    return math.ceil(longest / math.sqrt(first.scale[0] * min(first.ratio[0], 1 / first.ratio[1])))


def _has_a_place(field: Field) -> bool:
    if isinstance(field, Undeclared):  # it is refused after a resize, so only its size counts
        return field.is_picture or "mask" in field.offers
    return field.traits.geometry is not Geometry.STAYS


def _check_sizes(step: str, schema: Schema) -> None:
    size = sum(field.sample_bytes or 0 for field in schema.values())
    if size > MAX_SAMPLE_BYTES:
        raise OverLimit(
            f"{step} makes samples of {byte_size(size)}; the limit is {byte_size(MAX_SAMPLE_BYTES)}"
        )


def _trace_back(
    steps: Sequence[PlannedStep], wanted: set[str]
) -> tuple[list[PlannedStep], set[str], set[str]]:
    """The steps that the wanted fields need, the fields to read, and all those used on the way."""
    kept: list[PlannedStep] = []
    used = set(wanted)
    for planned in reversed(steps):
        if made := wanted.intersection(planned.step.changes):
            needed = {each for name in made for each in planned.step.needs.get(name, [name])}
            wanted = (wanted - made) | needed
            used |= needed
            kept.insert(0, planned)
    return kept, wanted, used


def recipe_steps(specs: Sequence[Transform]) -> tuple[tuple[str, str], ...]:
    return tuple((spec.name, json.dumps(spec.arguments())) for spec in specs)


def build_transforms(recipe: Recipe) -> list[Transform]:
    given = recipe.transforms[: MAX_TRANSFORMS + 1]
    try:
        specs = [build(name, _json_object(text, "arguments")) for name, text in given]
    except ValueError as error:
        raise Refused(str(error)) from None
    if sum(1 for _ in walk(specs)) > MAX_TRANSFORMS:
        raise OverLimit(f"too many transforms, nested ones included; the limit is {MAX_TRANSFORMS}")
    return specs


def _group_size(stages: Sequence[Stage], used: set[str]) -> int:
    largest = 1
    for stage in stages:
        sizes = [field.sample_bytes for name, field in stage.schema.items() if name in used]
        if None in sizes:
            return 1
        largest = max(largest, sum(size or 0 for size in sizes))
    return max(1, _GROUP_BYTES // largest)
