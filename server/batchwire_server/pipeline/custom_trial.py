"""Trial runs of a job's Custom steps, to learn the output schema of each.

The planner must know the fields after every step, but a Custom function does not declare what it
returns. So the function is run on a few samples, in a separate process, before a stream opens. The
result is stored in the job's recipe, from which every worker makes the same plan.
"""

import contextlib
import functools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from batchwire.transforms import Custom
from batchwire.transforms._containers import functions_called
from batchwire_server.errors import BadSample, Refused
from batchwire_server.fields.named_values import probe_indices
from batchwire_server.pipeline.apply_steps import (
    StepCrashed,
    apply_steps,
    trial_draws,
    trial_sample,
)
from batchwire_server.pipeline.recipe import Recipe, build_transforms, source_for
from batchwire_server.pipeline.step_planner import PlannedStep, first_stage, plan_stages
from batchwire_server.pipeline.tolerant_read import first_step_using, read_tolerantly
from batchwire_server.runtime import setup_tasks
from batchwire_server.runtime.arrays import Samples
from batchwire_server.runtime.failures import Fault, failed
from batchwire_server.runtime.processes.parallel import run_isolated
from batchwire_server.runtime.user_code.code_digests import refuse_without_modules
from batchwire_server.runtime.user_code.registry import UserError
from batchwire_server.runtime.user_code.sample_info import SampleInfo, working_on
from batchwire_server.sources import Source
from batchwire_server.transforms.custom.custom_step import (
    PROBED_SAMPLE,
    notes_on_withheld_fields,
    usable_fields,
)
from batchwire_server.transforms.custom.infer_schema import infer_output_schema
from batchwire_server.transforms.stage import OutputSchema

OutputSchemas = tuple[tuple[int, OutputSchema], ...]

_MAX_KNOWN_RECIPES = 256
# The keys are weak references, so that a source can be freed once a reload has replaced it.
_known: weakref.WeakKeyDictionary[Source, dict[Recipe, OutputSchemas]] = weakref.WeakKeyDictionary()
_one_at_a_time = setup_tasks.OneAtATime()


def with_output_schemas(source: Source, recipe: Recipe, mean: NDArray[np.float32] | None) -> Recipe:
    """Return the recipe with the output schema of each of its Custom steps filled in.

    `mean` is as for `make_plan`. Results are remembered for each source. Raises Refused if a trial
    fails.
    """
    if not functions_called(build_transforms(recipe)):
        return recipe
    refuse_without_modules(source.code)
    deciding = Recipe(recipe.options_json, recipe.transforms, recipe.kinds, recipe.fields)
    with _one_at_a_time((id(source), deciding)):
        known = _known.setdefault(source, {})
        if (output_schemas := known.get(deciding)) is None:
            find = functools.partial(_output_schemas, source, mean)
            limit = contextlib.nullcontext if source.runs_user_code else setup_tasks.short_deadline
            with limit():
                output_schemas = known[deciding] = run_isolated(
                    find, deciding, "trying Custom steps"
                )
            for old in list(known)[:-_MAX_KNOWN_RECIPES]:
                known.pop(old, None)
        return replace(recipe, output_schemas=output_schemas)


def _output_schemas(
    source: Source, mean: NDArray[np.float32] | None, recipe: Recipe
) -> OutputSchemas:
    source, specs = source_for(source, recipe), build_transforms(recipe)
    first = first_stage(source, recipe.fields, mean)
    found: dict[int, OutputSchema] = {}
    for slot, spec in enumerate(specs):
        if not functions_called([spec]):
            continue
        stages, steps = plan_stages(first, specs[:slot], found)
        if steps and steps[-1].step.collate:
            break  # No step may follow a collate function, and the planner will report that.
        try:
            probes = _probes(source, steps, usable_fields(stages[-1]), isinstance(spec, Custom))
            found[slot] = infer_output_schema(spec, stages[-1], probes, trial_draws())
        except (UserError, StepCrashed) as error:
            step = f"Custom({spec.function!r})" if isinstance(spec, Custom) else spec.name
            failure = failed(Fault.CODE, f"{step}: {error}", error.__cause__)
            notes = notes_on_withheld_fields(spec, stages[-1]) if isinstance(spec, Custom) else []
            message = ". ".join([failure.message, *notes])
            raise Refused(message, failure.traceback) from None
        except (ValueError, BadSample) as error:
            raise Refused(f"{spec.name} (transform {slot + 1}) cannot work: {error}") from None
    return tuple(found.items())


def _probes(
    source: Source, steps: Sequence[PlannedStep], fields: Collection[str], is_tolerant: bool
) -> list[Samples]:
    """Return these fields of a few samples, after the steps.

    If `is_tolerant`, a bad field that no step uses is returned as an Unreadable.
    """

    def is_dispensable(name: str) -> bool:
        user = first_step_using(steps, name)
        return is_tolerant if user is None else user.step.takes_unreadable

    readable = [name for name in source.schema if name not in source.unservable]
    probes, cause = [], None
    for index in probe_indices(min(len(source), source.samples_at_hand or len(source))):
        info = SampleInfo(index, source.key)
        try:
            read = functools.partial(trial_sample, source, index, steps=())
            samples = read_tolerantly(read, readable, is_dispensable)
            with working_on(info):
                samples = apply_steps(steps, samples, trial_draws)
        except BadSample as error:
            cause = error
            continue
        probes.append({name: samples[name] for name in fields} | {PROBED_SAMPLE: info})
    if not probes:
        raise ValueError(f"no sample can be read to try it on: {cause}")
    return probes
