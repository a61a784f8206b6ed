"""From a trainer's description of a job to something that workers can run."""

from importlib.metadata import version
from typing import NamedTuple

import cv2

from batchwire import transforms as T
from batchwire._core.limits import MAX_REPEATS
from batchwire._core.text import shorten
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.served import ServedSplit
from batchwire_server.catalog.statistics import Statistics
from batchwire_server.catalog.weights import Table
from batchwire_server.core.arrays import fingerprint
from batchwire_server.core.limits import MAX_BUCKET_WINDOW
from batchwire_server.engine.messages import Job
from batchwire_server.errors import OtherData, OverLimit, Refused
from batchwire_server.pipeline.order import Buckets
from batchwire_server.pipeline.planner import Plan, Recipe, build_transforms, make_plan
from batchwire_server.pipeline.probing import with_outlines
from batchwire_server.pipeline.sampling import Sampling, Subset

_DECODERS = [
    version(name) for name in ("batchwire", "pillow", "simplejpeg", "cykooz.resizer", "numpy")
] + [cv2.__version__]


class Prepared(NamedTuple):
    job: Job
    plan: Plan
    statistics_digest: str
    weights: Table | None
    """To be held while the job runs."""


def prepare(split: ServedSplit, wanted: pb.Job) -> Prepared:
    """Raises Refused. It may take long, the first time that statistics are needed."""
    if wanted.replace_bad and not wanted.mark_real:
        raise Refused("replace_bad needs mark_real")
    recipe = Recipe(
        options_json=wanted.selection.options_json,
        transforms=tuple((each.name, each.arguments_json) for each in wanted.transforms),
        kinds=tuple(sorted(wanted.kinds.items())),
        fields=tuple(wanted.fields),
        ragged=tuple(wanted.ragged),
        draft=wanted.draft,
        mark_real=wanted.mark_real,
        client_runs_tail=wanted.client_runs_tail,
    )
    specs = build_transforms(recipe)
    if T.Normalize() in specs:
        recipe = _statistics(split).fill_in_normalize(split.source, recipe)
    if any(isinstance(spec, T.Custom) for spec in specs):
        recipe = with_outlines(split.source, recipe)
    handle = mean = None
    needs_mean = any(isinstance(spec, T.CaffeTransform) and spec.mean == "file" for spec in specs)
    if needs_mean and split.source.mean is None:
        handle, mean = _statistics(split).mean_image()
    plan = make_plan(split.source, recipe, mean)
    if wanted.fingerprint and wanted.fingerprint != plan.source.fingerprint:
        raise OtherData(
            f"this server holds other data for {split.label}: its fingerprint is "
            f"{plan.source.fingerprint}, and the job began on {shorten(wanted.fingerprint, 64)}"
        )
    sampling, table = _sampling(wanted, plan), None
    if wanted.HasField("weights"):
        table = split.weights.get(plan.source, sampling.subset, wanted.weights)
    weights = table.handle if table else None
    job = Job(split.label, split.handle, recipe, sampling, weights, handle, wanted.replace_bad)
    computed = T.Normalize() in specs or handle
    return Prepared(job, plan, fingerprint(recipe.transforms, mean) if computed else "", table)


def cache_key(job: Job, plan: Plan) -> str:
    """Equal for jobs whose samples are the same after their fixed steps."""
    fixed = [job.recipe.transforms[planned.slot] for planned in plan.steps[: plan.fixed_steps]]
    draft = job.recipe.draft and job.recipe.transforms[:1]
    described = {name: str(field) for name, field in plan.cached.items()}
    source = plan.source
    return fingerprint(
        source.fingerprint, source.stamp, source.code, fixed, draft, described, _DECODERS
    )


def may_outlast_the_server(job: Job, plan: Plan) -> bool:
    """Not if the user's code had a hand in it: that may be edited."""
    slots = {planned.slot for planned in plan.steps[: plan.fixed_steps]}
    return not plan.source.runs_user_code and slots.isdisjoint(dict(job.recipe.outlines))


def _sampling(wanted: pb.Job, plan: Plan) -> Sampling:
    samples = min(len(plan.source), wanted.limit or len(plan.source))
    subset = Subset(samples, samples)
    if wanted.HasField("subset"):
        subset = Subset(wanted.subset.count, samples, wanted.subset.start, wanted.subset.seed)
        if not subset.size or subset.start + subset.size > samples:
            raise Refused(f"the subset must be a range of 1 to {samples:,} samples")
    if wanted.repeats > MAX_REPEATS:
        raise OverLimit(f"{wanted.repeats:,} repeats; the limit is {MAX_REPEATS:,}")
    if not wanted.shuffle and (wanted.HasField("weights") or wanted.repeats > 1):
        raise Refused("weights and repeats leave samples out, so they need shuffle=True")
    buckets = _buckets(wanted.buckets, plan) if wanted.HasField("buckets") else None
    return Sampling(subset, wanted.seed, wanted.shuffle, wanted.repeats or 1, buckets)


def _statistics(split: ServedSplit) -> Statistics:
    if split.statistics is None:
        raise Refused(
            f"{split.config.name} has no split 'train' to compute a mean from; give the values"
        )
    return split.statistics


def _buckets(wanted: pb.Buckets, plan: Plan) -> Buckets:
    if plan.source.lengths is None:
        raise Refused("bucket_by needs a format that knows its lengths: speech or deepspeech")
    if not 0 < wanted.block <= wanted.window or wanted.window % wanted.block:
        raise Refused("a bucket window must be a multiple of its block, and both above 0")
    if wanted.window > MAX_BUCKET_WINDOW:
        raise OverLimit(f"a bucket window of {wanted.window:,}; the limit is {MAX_BUCKET_WINDOW:,}")
    return Buckets(wanted.window, wanted.block, wanted.across_passes)
