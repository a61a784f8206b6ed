"""Planning the transforms that are nested in RandomApply, RandomChoice and Views.

A branch is one list of steps inside such a transform: an outcome of a choice, or the pipeline of a
view. Each branch is planned like a small pipeline, and then combined into a single Step.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire._shared.fields import Field, Schema
from batchwire_server.kernels.fused_geometry import FusedGeometry
from batchwire_server.kernels.render import render_frames
from batchwire_server.runtime.arrays import Samples
from batchwire_server.runtime.server_limits import MAX_VIEWS
from batchwire_server.runtime.user_code.registry import UserError
from batchwire_server.transforms.base import (
    PictureChange,
    Step,
    corrections_of,
    leading_fusers,
    plan_step,
)
from batchwire_server.transforms.stage import OutputSchema, Stage

Holder = T.RandomApply | T.RandomChoice | T.Views
"""A transform that has branches."""


def branches_of(spec: Holder, before: Stage) -> tuple[Sequence[Sequence[T.Transform]], Stage]:
    """Return the transform's branches, and the stage at which all of them begin.

    The branches of Views see only the field `image`.
    """
    if not isinstance(spec, T.Views):
        return [specs for _, specs in spec.branches()], before
    if len(spec.pipelines) > MAX_VIEWS:
        raise ValueError(f"it has {len(spec.pipelines):,} pipelines; the limit is {MAX_VIEWS}")
    refused = {name: cause for name, cause in before.refused.items() if name == "image"}
    return spec.pipelines, replace(before, schema={"image": image_to_view(before)}, refused=refused)


def image_to_view(before: Stage) -> Field:
    """Return the field of which views are made. Raises ValueError if there is none."""
    if "image" not in before.of_kind("image"):
        raise ValueError(f"it needs a field 'image', and there are {', '.join(before.schema)}")
    return before.schema["image"]


def plan_branches(spec: Holder, before: Stage) -> list["Branch"]:
    """Plan each of the transform's branches."""
    branches, start = branches_of(spec, before)
    output_schemas = dict(before.output_schema.members if before.output_schema else ())
    planned = []
    for branch, specs in enumerate(branches):
        steps, stage = [], start
        for place, member in enumerate(specs):
            steps.append(plan_member(spec, member, stage, output_schemas.get((branch, place))))
            stage = steps[-1].after
        planned.append(Branch(steps, start))
    return planned


def plan_member(
    holder: Holder, spec: T.Transform, before: Stage, output_schema: OutputSchema | None
) -> Step:
    """Plan one step of a branch. Raises ValueError if it collates, or adds or removes a field."""
    step = plan_step(spec, replace(before, output_schema=output_schema))
    if step.collate:
        raise ValueError(f"{spec.label} collates, so it must be the last step, and outside others")
    if isinstance(spec, T.Custom):
        step = _nested_custom_step(spec, step, before)
    after = step.after
    if after.schema.keys() != before.schema.keys() or after.flow_is_scaled != before.flow_is_scaled:
        rule = "cannot be in a view" if isinstance(holder, T.Views) else "must always apply"
        raise ValueError(f"{spec.label} changes what the fields are, so it {rule}")
    return step


def _nested_custom_step(spec: T.Custom, step: Step, before: Stage) -> Step:
    """Adapt a Custom step for use in a branch.

    Its errors are prefixed with the function's name. Undeliverable fields, which the function is
    not given, stay in the stage, so that the step does not seem to remove them.
    """

    def apply(samples: Samples, draws: Draws) -> Samples:
        try:
            return step.apply(samples, draws)
        except UserError as error:
            raise UserError(f"{spec.label}: {error}") from error.__cause__

    withheld = {n: before.schema[n] for n in before.refused if n not in step.after.schema}
    after = replace(
        step.after.with_fields(withheld),
        refused={**step.after.refused, **{name: before.refused[name] for name in withheld}},
        has_views=before.has_views,
    )
    return replace(step, apply=apply, after=after)


class Branch:
    """The planned steps of one branch.

    If the only field is a picture, the leading steps that can be fused are one call of the kernel.
    """

    def __init__(self, steps: Sequence[Step], before: Stage) -> None:
        self._steps, self._picture = steps, _lone_picture(before.schema)
        self._fusers = leading_fusers(steps) if self._picture else []
        self.step = _combined(steps, before, self._apply)
        """All the steps as one."""

    def fuse(self, height: int, width: int, draws: Draws) -> FusedGeometry | None:
        """Return the geometry of one picture's leading steps, or None if they cannot be fused."""
        geometry = FusedGeometry(height, width)
        for number, fuser in enumerate(self._fusers):
            numbers = draws.within(number).uniform(fuser.draws)[0].tolist() if fuser.draws else []
            if not fuser.change(geometry, numbers):
                return None
        return geometry if self._fusers else None

    def finish(self, samples: Samples, draws: Draws, is_fused: bool) -> Samples:
        """Apply the steps. With `is_fused`, the geometry from `fuse` has been applied already."""
        done = len(self._fusers) if is_fused else 0
        for number, step in enumerate(self._steps[done:], done):
            if not samples.keys().isdisjoint(step.changes):
                samples = {**samples, **step.apply(samples, draws.within(number))}
        return samples

    def _apply(self, samples: Samples, draws: Draws) -> Samples:
        name, geometry = self._picture, None
        if self._fusers and name in samples and len(samples[name]) == 1:
            height, width = samples[name].shape[1:3]
            if geometry := self.fuse(height, width, draws):
                samples = {**samples, name: render_frames(samples[name], geometry, name)}
        return self.finish(samples, draws, geometry is not None)


def _combined(
    steps: Sequence[Step], before: Stage, apply: Callable[[Samples, Draws], Samples]
) -> Step:
    """Return a step with this function, and with the declarations of all these steps together."""
    changes = {name for step in steps for name in step.changes}
    needs = {name: _needed_for(name, steps) for name in changes}
    notes = [note for step in steps for note in step.notes]
    one_at_a_time = any(step.one_at_a_time for step in steps)
    after = steps[-1].after if steps else before
    corrections = corrections_of(steps)
    step = Step(apply, after, changes, needs, notes, corrections, one_at_a_time=one_at_a_time)
    return replace(step, each_picture=_one_after_another(steps))


def _one_after_another(steps: Sequence[Step]) -> Callable[[Draws], PictureChange] | None:
    """Return the `each_picture` of all these steps together, or None if any of them lacks one."""
    parts = [step.each_picture for step in steps if step.each_picture]

    def each_picture(draws: Draws) -> PictureChange:
        changes = [part(draws.within(number)) for number, part in enumerate(parts)]

        def changed(name: str, array: NDArray[Any], row: int) -> NDArray[Any]:
            for change in changes:
                array = change(name, array, row)
            return array

        return changed

    return each_picture if len(parts) == len(steps) else None


def _needed_for(name: str, steps: Sequence[Step]) -> set[str]:
    """Return all fields that the steps need to compute `name`.

    A step runs whenever a field that it changes is present, so needs are followed transitively.
    """
    needed: set[str] = set()
    more = {name}
    while more:
        needed |= more
        more = {n for step in steps for each in more for n in step.needs.get(each, ())} - needed
    return needed


def _lone_picture(schema: Schema) -> str:
    """Return the name of the only field if it is an image that the kernel accepts, or else ""."""
    if len(schema) != 1:
        return ""
    ((name, field),) = schema.items()
    is_plain = (field.kind, field.dtype, len(field.shape)) == ("image", "uint8", 3)
    return name if is_plain and not field.channels_first else ""
