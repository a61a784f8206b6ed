"""Trying a job's Custom steps on a few samples, to learn what fields they give."""

import functools
import threading
from dataclasses import replace

from batchwire import transforms as T
from batchwire_server.core import user_code
from batchwire_server.core.failures import Fault, failed
from batchwire_server.core.parallel import run_isolated
from batchwire_server.errors import BadSample, Refused
from batchwire_server.pipeline.applying import StepCrashed, trial_draws, trial_sample
from batchwire_server.pipeline.planner import Recipe, build_transforms, plan_stages, source_for
from batchwire_server.sources import Source
from batchwire_server.sources.samples import probe_indices
from batchwire_server.transforms.custom import Outline, given_to_function, outline, withheld

_lock = threading.Lock()


def _outlines(source: Source, recipe: Recipe) -> tuple[tuple[int, Outline], ...]:
    source = source_for(source, recipe)
    specs, found = build_transforms(recipe), dict[int, Outline]()
    readable = [name for name in source.schema if name not in source.unservable]
    for slot, spec in enumerate(specs):
        if not isinstance(spec, T.Custom):
            continue
        stages, steps = plan_stages(source, specs[:slot], found, None, recipe.fields)
        probes, cause = [], None
        try:
            given = given_to_function(stages[-1])
            for index in probe_indices(len(source)):
                try:
                    samples = trial_sample(source, index, readable, steps)
                    probes.append({name: samples[name] for name in given})
                except BadSample as error:
                    cause = error
            if not probes:
                raise ValueError(f"no sample can be read to try it on: {cause}")
            found[slot] = outline(spec, stages[-1], probes, trial_draws())
        except (user_code.UserError, StepCrashed) as error:
            failure = failed(Fault.CODE, f"Custom({spec.function!r}): {error}", error.__cause__)
            message = ". ".join([failure.message, *withheld(spec, stages[-1])])
            raise Refused(message, failure.traceback) from None
        except (ValueError, BadSample) as error:
            raise Refused(f"Custom (transform {slot + 1}) cannot work: {error}") from None
    return tuple(found.items())


@functools.lru_cache(256)
def _remembered(source: Source, recipe: Recipe) -> tuple[tuple[int, Outline], ...]:
    return run_isolated(functools.partial(_outlines, source), recipe, "trying Custom steps")


def with_outlines(source: Source, recipe: Recipe) -> Recipe:
    if not source.code.modules:
        raise Refused(
            "Custom needs `modules` in the server's configuration, and this dataset has none"
        )
    with _lock:  # a job's ranks all ask at once
        outlines = _remembered(
            source, Recipe(recipe.options_json, recipe.transforms, recipe.kinds, recipe.fields)
        )
    return replace(recipe, outlines=outlines)
