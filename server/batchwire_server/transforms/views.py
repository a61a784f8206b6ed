"""Views, which runs several pipelines on one decoded image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire._shared.fields import Schema
from batchwire._tail.conversion import CONVERSIONS
from batchwire_server.runtime import timers
from batchwire_server.runtime.arrays import Samples
from batchwire_server.transforms.base import Step, Values, corrections_of, implements, plan_step
from batchwire_server.transforms.branches import Branch, plan_branches
from batchwire_server.transforms.image.open_picture import OpenPicture, render_pictures
from batchwire_server.transforms.stage import Stage, is_aligned_with_image
from batchwire_server.transforms.undeliverable_fields import Cause


@implements(T.Views, values=Values.KEPT)
def views(spec: T.Views, before: Stage) -> Step:
    """Plan a step that replaces `image` with one field for each of the pipelines."""
    planned = plan_branches(spec, before)
    branches = {f"view{number}": each.step for number, each in enumerate(planned, 1)}

    def apply(samples: Samples, draws: Draws) -> Samples:
        image, own_draws = samples["image"], [draws.within(n) for n in range(len(planned))]
        if isinstance(image, OpenPicture):
            made = _from_open_picture(image, planned, own_draws)
        else:
            each = zip(branches.values(), own_draws, strict=True)
            made = [step.apply({"image": image}, own) for step, own in each]
        return {name: view["image"] for name, view in zip(branches, made, strict=True)}

    after = with_views(before, {name: b.after.schema["image"] for name, b in branches.items()})
    needs = dict.fromkeys(branches, ("image",))
    corrections = corrections_of(branches.values())
    notes = list(dict.fromkeys(note for branch in branches.values() for note in branch.notes))
    step = Step(apply, after, branches, needs, notes, corrections, one_at_a_time=True)
    return replace(step, takes_open_picture="image")


def with_views(before: Stage, fields: Schema) -> Stage:
    """Return the stage in which these views have replaced `image`."""
    others = {name: field for name, field in before.schema.items() if name != "image"}
    after = replace(before, schema={**fields, **others}, has_views=True)
    return after.refusing(Cause.SPLIT, is_aligned_with_image)


def _from_open_picture(
    picture: OpenPicture, branches: Sequence[Branch], draws: Sequence[Draws]
) -> list[Samples]:
    """Make each view of a picture, which is decoded once and only as far as the views need."""
    height, width, channels = picture.shape
    each = list(zip(branches, draws, strict=True))
    fused = (branch.fuse(height, width, own) for branch, own in each)
    geometries = [geometry for geometry in fused if geometry and not geometry.earlier]
    stage = timers.switch("decode")
    if len(geometries) < len(branches):
        image = {"image": picture.pixels()[None]}
        timers.switch(stage)
        return [branch.step.apply(image, own) for branch, own in each]
    outs = [np.empty((*geometry.size, channels), np.uint8) for geometry in geometries]
    render_pictures([picture] * len(outs), geometries, outs, "image")
    timers.switch(stage)
    return [
        branch.finish({"image": out[None]}, own, is_fused=True)
        for (branch, own), out in zip(each, outs, strict=True)
    ]


def split_off_conversions(spec: T.Views, before: Stage) -> tuple[Step, list[T.Transform]]:
    """Plan Views without the conversions, such as Normalize, that end all of its pipelines.

    Return the step and those conversions. The client runs them, so the views are sent unconverted.
    """
    others = (field for name, field in before.schema.items() if name != "image")
    if any(field.traits.intensities or field.has_channels for field in others):
        return plan_step(spec, before), []  # The client would convert those fields too.
    shared: list[T.Transform] = []
    for first, *rest in zip(*map(reversed, spec.pipelines), strict=False):
        if not isinstance(first, CONVERSIONS) or any(each != first for each in rest):
            break
        shared.insert(0, first)
    shortened = T.Views([specs[: len(specs) - len(shared)] for specs in spec.pipelines])
    return plan_step(shortened.with_origin(spec.origin), before), shared
