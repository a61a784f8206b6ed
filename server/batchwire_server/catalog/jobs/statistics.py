"""Computes a training split's mean image, and its mean and standard deviation by channel.

A job needs them if it has a bare `Normalize()`, which is one without arguments, or subtracts a mean
image that the dataset does not supply. They are computed on first use, and kept in the state
folder.
"""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwire import transforms as T
from batchwire._shared.fields import Schema
from batchwire._tail.conversion import is_wide_integer, seems_for_unit_range
from batchwire.transforms._containers import origin_only_step, walk
from batchwire.transforms._origin import Origin
from batchwire_server.catalog.identity.split_identity import Identity
from batchwire_server.engine.memory.shared_objects import Handle, SharedObjects
from batchwire_server.errors import BadSample, Refused
from batchwire_server.pipeline.apply_steps import trial_sample
from batchwire_server.pipeline.planner import make_plan
from batchwire_server.pipeline.recipe import Recipe, build_transforms, recipe_steps, source_for
from batchwire_server.pipeline.step_planner import (
    first_stage,
    plan_stages,
    refusing_transform,
    tail_start,
)
from batchwire_server.runtime.arrays import Indices, Samples
from batchwire_server.runtime.processes.parallel import (
    in_ranges,
    in_threads,
    parallel_map,
    run_isolated,
    run_where_safe,
)
from batchwire_server.runtime.setup_tasks import OneAtATime
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_source import blocks_of
from batchwire_server.state import Arrays, State
from batchwire_server.transforms import Values, implementation_of

Array = NDArray[Any]

_MAX_SAMPLES = 100_000
_PIXELS_AT_ONCE = 1 << 16
# This size is fixed, so that the sums do not depend on the number of processes.
_SAMPLES_PER_TASK = 256

log = logging.getLogger(__name__)


def needs_statistics(spec: T.Transform) -> bool:
    """Return whether the transform is a bare `Normalize()`, whose values must be measured."""
    return spec == T.Normalize()


def _casts_alone(spec: T.Transform) -> list[T.Transform]:
    """Return a step with only the dtype casts of the transform's torchvision origin, if any."""
    origin = Origin(spec.origin.casts, spec.origin.postponed)
    return [origin_only_step(origin)] if origin.casts else []


def _conversions(earlier: Sequence[T.Transform]) -> list[T.Transform]:
    """Return those steps before a bare `Normalize()` that must be applied before measuring.

    These are the steps that convert values. Raise Refused if a step changes the values in a way
    that cannot be measured.
    """
    found = []
    for depth, spec in walk(earlier):
        values = implementation_of(spec).values
        # A nested conversion is refused, because it may not apply to every sample.
        if values is Values.CONVERTED and depth == 0:
            found.append(spec)
        elif values is not Values.KEPT:
            raise Refused(f"Normalize() cannot follow {spec.name} without a mean and std")
        else:
            found += _casts_alone(spec)
    return found


def _intensities(source: Source, recipe: Recipe, up_to_tail: bool = False) -> Schema:
    """Return the fields that a Normalize would act on after the recipe's steps.

    `up_to_tail` leaves out the tail, which is the last steps, that run in the client.
    """
    specs = build_transforms(recipe)
    steps = specs[: tail_start(specs)] if up_to_tail else specs
    stages, _ = plan_stages(first_stage(source_for(source, recipe)), steps, output_schemas={})
    with refusing_transform(T.Normalize(), len(specs)):
        return stages[-1].having(lambda traits: traits.intensities)


def _pixels(source: Source, recipe: Recipe, indices: Indices) -> Iterator[tuple[str, Array]]:
    """Yield the key and the values, channels last, for each field of each readable sample."""
    plan = make_plan(source, recipe)

    def sample_at(index: int) -> Samples | None:
        try:
            return trial_sample(plan.source, index, plan.read, plan.steps)
        except BadSample:
            return None  # The bad sample is reported when a trainer reaches it.

    chosen, spread = indices.tolist(), in_threads if source.waits_for_samples else map
    for index, samples in zip(chosen, spread(sample_at, chosen), strict=True):
        if samples is None:
            continue
        for name, field in plan.schema.items():
            values = samples[name][0]
            values = np.moveaxis(values, -3, -1) if field.channels_first else values
            yield (
                plan.source.key(index),
                values if field.has_channels else values[..., None],
            )


def _moments(source: Source, recipe: Recipe, indices: Indices) -> Any:
    """Return each channel's count, sum and sum of squares over these samples."""
    total: Any = 0
    for _, pixels in _pixels(source, recipe, indices):
        listed = pixels.reshape(-1, pixels.shape[-1])
        for part in in_ranges(len(listed), _PIXELS_AT_ONCE):
            planes = np.array(listed[part.start : part.stop].T, np.float64, order="C")
            counts, sums = np.full(len(planes), len(part)), planes.sum(axis=1)
            total += np.array([counts, sums, np.square(planes, out=planes).sum(axis=1)])
    return total


def _first_image_shape(source: Source) -> tuple[int, ...] | None:
    for _, pixels in _pixels(source, Recipe(fields=("image",)), np.arange(len(source))):
        return pixels.shape
    return None


def _pixel_sums(source: Source, shape: tuple[int, ...], indices: range) -> tuple[Array, int]:
    total, count = np.zeros(shape), 0
    for key, pixels in _pixels(source, Recipe(fields=("image",)), np.array(indices)):
        if pixels.shape != shape:
            raise Refused(
                f"a mean image needs images of one size, but {key} is {pixels.shape} and the "
                f"first is {shape}. Give per-channel values as the mean."
            )
        total += pixels
        count += 1
    return total, count


class Statistics:
    """The statistics of one dataset's training split, which jobs on any of its splits use."""

    def __init__(
        self, label: str, source: Source, identity: Identity, state: State, objects: SharedObjects
    ) -> None:
        self._label, self._source, self._state, self._objects = label, source, state, objects
        self._identity = identity
        self._one_at_a_time = OneAtATime()
        self._mean: tuple[Handle, NDArray[np.float32]] | None = None
        self._known: dict[Recipe, tuple[Array, Array]] = {}

    @property
    def fetches_too_much(self) -> bool:
        """True if measuring would load more blocks than the state folder holds."""
        blocks = blocks_of(self._source)
        return bool(blocks and blocks.copy_bytes(of_remote=True).sum() > self._state.size)

    def mean_image(self) -> tuple[Handle, NDArray[np.float32]]:
        """Return the mean of all images, with the handle by which workers find it."""
        with self._one_at_a_time("mean image"):
            if self._mean is None:
                mean = self._find_mean_image()
                self._mean = self._objects.put(mean), mean
            return self._mean

    def _find_mean_image(self) -> NDArray[np.float32]:
        def compute() -> Arrays:
            what, isolated = f"averaging {self._label}", self._source.runs_user_code
            run = run_isolated if isolated else run_where_safe
            shape = run(_first_image_shape, self._source, what)
            if shape is None:
                raise Refused(f"no sample of {self._label} can be read")
            add_up = functools.partial(_pixel_sums, self._source, shape)
            tasks = in_ranges(len(self._source), _SAMPLES_PER_TASK)
            total, count = np.zeros(shape), 0
            for sums, added in parallel_map(add_up, tasks, what, "parts", isolated=isolated):
                total, count = total + sums, count + added
            log.info("computed the mean image of %s", self._label)
            return {"mean": (total / count).astype(np.float32)}

        subject = [self._identity.place]
        return self._state.remember("mean", subject, self._identity.local, compute)["mean"]

    def fill_in_normalize(self, served: Source, recipe: Recipe) -> Recipe:
        """Return the recipe with the measured mean and std in every bare `Normalize()`.

        `served` is the source of the job's own split, which need not be the training split.
        """
        specs = build_transforms(recipe)
        for slot, spec in enumerate(specs):
            if needs_statistics(spec):
                before = replace(recipe, transforms=recipe_steps(specs[:slot]))
                specs[slot] = self._normalize(served, before, specs[:slot], spec)
        return replace(recipe, transforms=recipe_steps(specs))

    def _normalize(
        self, served: Source, before: Recipe, earlier: Sequence[T.Transform], bare: T.Transform
    ) -> T.Normalize:
        counted = recipe_steps([*_conversions(earlier), *_casts_alone(bare)])
        arriving = next(iter(_intensities(served, before, up_to_tail=True).values()))
        kinds = tuple(pair for pair in before.kinds if pair[0] in self._source.schema)
        recipe = Recipe(before.options_json, counted, kinds)
        fields = _intensities(self._source, recipe)
        measured, *others = fields.values()
        if any(field.dtype != measured.dtype for field in others):
            listed = ", ".join(f"{name!r} is {field}" for name, field in fields.items())
            raise Refused(
                f"Normalize() would measure values of different types together: {listed}. Give it "
                "a mean and std, or declare the kind `plain` for the fields that it should leave."
            )
        recipe = replace(recipe, fields=tuple(fields))
        if recipe not in self._known:
            with self._one_at_a_time(recipe):
                self._known[recipe] = self._known.get(recipe) or self._mean_and_std(recipe)
        mean, std = self._known[recipe]
        if measured.dtype == "uint8":
            mean, std = mean / 255, std / 255
        # Stacking a pair and making patches both repeat the channels.
        repeats = 1 if len(mean) == 1 else (arriving.channels or 0) // len(mean)
        step = T.Normalize(mean.tolist() * repeats, np.where(std > 0, std, 1).tolist() * repeats)
        casts = bare.origin.casts
        if is_wide_integer(measured) and seems_for_unit_range(step):
            # Measured values are right even if they look as if meant for the range 0 to 1. The
            # cast keeps them from being rejected as a mistake.
            casts += ("float32",)
        return step.with_origin(replace(bare.origin, casts=casts))

    def _mean_and_std(self, recipe: Recipe) -> tuple[Array, Array]:
        """Measure up to `_MAX_SAMPLES` evenly spaced samples, unless the result is cached."""
        source = make_plan(self._source, recipe).source

        def compute() -> Arrays:
            count = min(len(source), _MAX_SAMPLES)
            chosen = np.arange(count) * len(source) // count
            tasks = [chosen[part.start : part.stop] for part in in_ranges(count, _SAMPLES_PER_TASK)]
            measure = functools.partial(_moments, self._source, recipe)
            total = sum(
                parallel_map(
                    measure,
                    tasks,
                    f"measuring {self._label}",
                    "parts",
                    isolated=source.runs_user_code,
                )
            )
            if not isinstance(total, np.ndarray) or not np.isfinite(total).all():
                raise Refused(
                    f"{self._label} has no readable samples, or values that are not finite"
                )
            mean = total[1] / total[0]
            std = np.sqrt(np.maximum(total[2] / total[0] - mean**2, 0))
            log.info("computed the statistics of %s: mean %s, std %s", self._label, mean, std)
            return {"mean": mean, "std": std}

        subject = [self._identity.place, recipe]
        found = self._state.remember("statistics", subject, self._identity.local, compute)
        return found["mean"], found["std"]
