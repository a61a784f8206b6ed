"""Checks what a job asks of one dataset, and prepares that dataset as a member of the job.

`prepare_member` verifies the data and the user code, fills in any statistics, plans the pipeline,
and builds the tables for subsets, weights and batching.
"""

from collections.abc import Sequence
from importlib.metadata import version
from typing import NamedTuple

import cv2

from batchwire._shared.carried_pass import CarriedPass
from batchwire._shared.limits import MAX_REPEATS
from batchwire._shared.message_text import shorten
from batchwire.transforms import Transform
from batchwire.transforms._containers import functions_called, walk
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.identity.snapshots import mark_as_used
from batchwire_server.catalog.jobs.batch_tables import BatchTable
from batchwire_server.catalog.jobs.block_tables import check_suits_blocks, notes_on_sorting
from batchwire_server.catalog.jobs.shared_arrays import SharedArray
from batchwire_server.catalog.jobs.statistics import Statistics, needs_statistics
from batchwire_server.catalog.jobs.subsets import Chosen, pick_in
from batchwire_server.catalog.jobs.token_lengths import (
    tried_numbers,
    truncation_notes,
    with_lengths_of,
)
from batchwire_server.catalog.jobs.uploads import NO_UPLOAD, Upload
from batchwire_server.catalog.served_split import ServedSplit
from batchwire_server.engine.messages import Member
from batchwire_server.errors import OtherData, OverLimit, Refused
from batchwire_server.fields.object_kinds import spelling_of
from batchwire_server.kernels.library import VERSION as KERNEL_VERSION
from batchwire_server.pipeline.carried_order import CarriedOrder
from batchwire_server.pipeline.custom_trial import with_output_schemas
from batchwire_server.pipeline.length_groups import LengthGroups
from batchwire_server.pipeline.planner import Plan, make_plan
from batchwire_server.pipeline.recipe import (
    Recipe,
    apply_options,
    build_transforms,
    with_all_fields,
)
from batchwire_server.pipeline.sampling import Sampling, Subset
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.runtime.server_limits import MAX_BUCKET_WINDOW
from batchwire_server.runtime.user_code.code_digests import code_digest
from batchwire_server.sources import Source
from batchwire_server.sources.base import Pick
from batchwire_server.sources.blocks.block_source import blocks_of
from batchwire_server.sources.compat import accepted_fingerprints
from batchwire_server.sources.selection.picked_rows import naming
from batchwire_server.transforms import implementation_of

_LIBRARIES = ("batchwire", "av", "numpy", "pillow", "simplejpeg", "soundfile", "soxr")
_DECODERS = [*map(version, _LIBRARIES), cv2.__version__, str(KERNEL_VERSION)]
"""The versions of everything that can change a decoded sample. They enter the cache key."""


class PreparedMember(NamedTuple):
    """One dataset of a job: the `Member` that workers receive, and what the main process keeps."""

    member: Member
    plan: Plan
    statistics_digest: str
    """A digest that covers the statistics which the server computed for the job, or "" if none."""
    code_digest: str
    tables: list[SharedArray]
    """The shared arrays that `member` refers to. They must be held for as long as the job runs."""
    notes: list[str]
    """The warnings to send to the trainer when its stream opens."""
    sampling: Sampling
    """The member's sampling with its `runs`, for use in this process."""


def check_same_data(split: ServedSplit, source: Source, job: pb.Job) -> None:
    """Raise OtherData unless the split holds the data that the job began with.

    `source` is the split's source with the job's options applied.
    """
    if job.fingerprint and job.fingerprint not in accepted_fingerprints(source):
        what, own, theirs = "fingerprint", source.fingerprint, job.fingerprint
    elif job.content_digest and job.content_digest != split.identity.content:
        what, own, theirs = "content digest", split.identity.content, job.content_digest
    elif edited := [n for n, d in job.column_digests.items() if split.identity.columns.get(n) != d]:
        what, theirs = f"digest of the column {edited[0]!r}", job.column_digests[edited[0]]
        own = split.identity.columns.get(edited[0], "none")
    else:
        return
    raise OtherData(
        f"this server holds other data for {split.label}: its {what} is {own}, and the job "
        f"began on {shorten(theirs, 64)}"
    )


def pick_of(source: Source, asked: pb.Job | pb.DescribeDatasetRequest) -> Pick | None:
    """Return the request's filter, limit and subset if the source applies them, or else None."""
    if not apply_options(source, asked.selection.options_json).picks_itself:
        return None
    if isinstance(asked, pb.Job) and asked.HasField("subset"):
        raise Refused(
            "packed rows and windows take pick, position_subset or key_subset, and not subset"
        )
    return pick_in(asked)


def _checked_code_digest(split: ServedSplit, specs: Sequence[Transform], job: pb.Job) -> str:
    digest = code_digest(split.source.code, functions_called(specs))
    if job.code_digest and job.code_digest != digest:
        raise OtherData(
            f"this server has other code, or other arguments, for {split.label}: its code digest "
            f"is {digest}, and the job began on {shorten(job.code_digest, 64)}"
        )
    return digest


def prepare_member(
    split: ServedSplit, wanted: pb.Job, upload: Upload = NO_UPLOAD, may_measure: bool = True
) -> PreparedMember:
    """Check a request against one split and build the job's member, or raise Refused.

    This can take long the first time that statistics are needed. `may_measure` is false in a mix,
    where a request that needs statistics is refused.
    """
    if wanted.replace_bad and not wanted.mark_real:
        raise Refused("replace_bad needs mark_real")
    recipe = Recipe(
        options_json=wanted.selection.options_json,
        transforms=_steps_of(wanted),
        kinds=tuple(sorted(wanted.kinds.items())),
        fields=tuple(wanted.fields),
        ragged=tuple(wanted.ragged),
        draft=wanted.draft,
        mark_real=wanted.mark_real,
        client_runs_tail=wanted.client_runs_tail,
        pick=pick_of(split.source, wanted),
        carried=_carried_order(wanted),
    )
    specs = build_transforms(recipe)
    check_same_data(split, apply_options(split.source, recipe.options_json, recipe.pick), wanted)
    code = _checked_code_digest(split, specs, wanted)
    mark_as_used(split.snapshot)
    check_suits_blocks(wanted, split.opening.by_blocks)
    is_measured = any(map(needs_statistics, specs))
    if is_measured and not may_measure:
        raise Refused("in a mix, Normalize needs its mean and std, as they differ between datasets")
    if is_measured:
        recipe = _statistics(split, wanted).fill_in_normalize(split.source, recipe)
    handle = mean = None
    needs_mean = any(implementation_of(spec).needs_mean_image(spec) for _, spec in walk(specs))
    if needs_mean and split.source.mean is None:
        if not may_measure:
            raise Refused("in a mix, no mean image is computed; give each dataset one to subtract")
        handle, mean = _statistics(split, wanted).mean_image()
    recipe = with_output_schemas(split.source, recipe, mean)
    plan = make_plan(split.source, recipe, mean)
    # Columns that are served only on request can be used without being named in `fields`.
    whole = with_all_fields(split.source, recipe)
    chosen = split.subsets.of_job(whole, wanted, upload.indices)
    sampling, picked = _sampling(wanted, chosen.subset), chosen.table
    weights = lengths = runs = None
    if wanted.HasField("weights"):
        weights = split.weights.get(whole, chosen, wanted.weights, upload.weights)
    if sampling.buckets:
        name = wanted.buckets.field
        measured = whole if name else plan.source
        if name or measured.lengths is None:
            measured = with_lengths_of(name, measured, specs)
        lengths = split.columns.lengths(measured, name)
    if wanted.HasField("batching"):
        picked, runs, batching = _batch_table(split, whole, chosen, wanted)
        sampling = sampling._replace(batching=batching)
    if split.opening.by_blocks:
        with naming(split.label):
            windows, runs = split.blocks.get(whole, chosen, wanted)
        sampling = sampling._replace(windows=windows)
    member = Member(
        split.label,
        split.handle,
        recipe,
        sampling,
        draw_seed=wanted.seed,
        weights=weights.handle if weights else None,
        picked=picked.handle if picked else None,
        lengths=lengths.handle if lengths else None,
        runs=runs.handle if runs else None,
        mean=handle,
    )
    statistics = fingerprint(recipe.transforms, mean) if is_measured or handle else ""
    tables = [each for each in (weights, picked, lengths, runs) if each]
    notes = plan.notes
    blocks = blocks_of(split.source)
    if blocks and wanted.shuffle and sampling.windows and sampling.windows.per_pass > 1:
        notes += split.columns.remember("sorting", [], lambda: notes_on_sorting(blocks))
    if plan.tokenizers:
        if whole.samples_at_hand:
            tried = tried_numbers(min(whole.samples_at_hand, len(whole)))
        else:
            tried = chosen.filled_in.indices(tried_numbers(chosen.subset.size))
        about = [
            whole.fingerprint,
            chosen.key,
            recipe.transforms,
            [t.digest for t in plan.tokenizers],
        ]
        notes += split.columns.remember(
            "truncation", about, lambda: list(truncation_notes(whole, specs, tried))
        )
    sampling = sampling._replace(runs=runs.values if runs else None)
    return PreparedMember(member, plan, statistics, code, tables, notes, sampling)


def _steps_of(wanted: pb.Job) -> tuple[tuple[str, str], ...]:
    return tuple((each.name, each.arguments_json) for each in wanted.transforms)


def _batch_table(split: ServedSplit, source: Source, chosen: Chosen, wanted: pb.Job) -> BatchTable:
    if (budget := wanted.batching.budget).tokens:
        specs = build_transforms(Recipe(transforms=_steps_of(wanted)))
        source = with_lengths_of(budget.field, source, specs)
    return split.batches.get(source, chosen, wanted.batching)


def chosen_samples(split: ServedSplit, wanted: pb.Job, upload: Upload) -> tuple[Source, Chosen]:
    """Return the source and the samples of a job, for a call that reads no batch."""
    kinds, pick = tuple(sorted(wanted.kinds.items())), pick_of(split.source, wanted)
    recipe = Recipe(wanted.selection.options_json, kinds=kinds, pick=pick)
    source = with_all_fields(split.source, recipe)
    check_same_data(split, source, wanted)
    mark_as_used(split.snapshot)
    return source, split.subsets.of_job(source, wanted, upload.indices)


def count_batches(split: ServedSplit, wanted: pb.Job, upload: Upload) -> dict[int, int]:
    """Return the number of batches of each size in a pass of a job that has `batching`."""
    if wanted.HasField("mix"):
        raise Refused("count the batches of a mix for each of its datasets alone")
    source, chosen = chosen_samples(split, wanted, upload)
    with naming(split.label):
        return _batch_table(split, source, chosen, wanted).batch_sizes()


def kinds_digest(member: Member, plan: Plan) -> str:
    """Return a digest of the kinds of those fields that the job's transforms can change.

    Plain and undeclared fields are left out, because declaring a field `plain` changes no batch of
    a job that could run before.
    """
    kinds = {name: spelling_of(f) for name, f in plan.source.schema.items() if name in plan.read}
    kinds |= {name: kind for name, kind in member.recipe.kinds if name in plan.read}
    touched = {name: kind for name, kind in kinds.items() if kind not in ("plain", "undeclared")}
    return fingerprint(touched if member.recipe.transforms else {})


def cache_key(split: ServedSplit, member: Member, plan: Plan) -> str:
    """Return the job's key in the sample cache.

    Jobs get the same key if their samples are the same after the fixed steps, which are the leading
    steps that draw no random numbers.
    """
    recipe, source = member.recipe, plan.source
    fixed = [recipe.transforms[planned.slot] for planned in plan.fixed]
    draft = recipe.draft and recipe.transforms[:1]
    described = {name: repr(field) for name, field in plan.cached.items()}
    code = "" if plan.is_disk_cacheable else source.code.key
    data = [split.identity.local, source.fingerprint, recipe.options_json, recipe.kinds]
    data += [each.digest for each in plan.tokenizers]
    return fingerprint(data, code, fixed, draft, described, _DECODERS)


def _sampling(wanted: pb.Job, subset: Subset) -> Sampling:
    if wanted.repeats > MAX_REPEATS:
        raise OverLimit(f"{wanted.repeats:,} repeats; the limit is {MAX_REPEATS:,}")
    if not wanted.shuffle and (wanted.HasField("weights") or wanted.repeats > 1):
        raise Refused("weights and repeats leave samples out, so they need shuffle=True")
    is_regrouped = wanted.HasField("weights") or wanted.HasField("buckets") or wanted.repeats > 1
    if wanted.HasField("batching") and is_regrouped:
        raise Refused("batching cannot be combined with weights, repeats or buckets")
    if wanted.batching.HasField("per_class") and not wanted.shuffle:
        raise Refused("PerClass draws samples at random, so it needs shuffle=True")
    buckets = _buckets(wanted.buckets) if wanted.HasField("buckets") else None
    return Sampling(subset, wanted.seed, wanted.shuffle, wanted.repeats or 1, buckets)


def _carried_order(wanted: pb.Job) -> CarriedOrder | None:
    if not wanted.HasField("carried"):
        return None
    if wanted.HasField("weights") or wanted.HasField("buckets") or wanted.repeats > 1:
        raise Refused("a carried pass cannot be combined with weights, repeats or buckets")
    carried = CarriedPass(*(getattr(wanted.carried, name) for name in CarriedPass._fields))
    if not carried.pass_rows or carried.offset >= carried.row_length or max(carried) >> 62:
        raise Refused("a carried pass needs rows, an offset within one, and numbers below 2^62")
    return CarriedOrder(carried, wanted.seed, wanted.shuffle)


def _statistics(split: ServedSplit, wanted: pb.Job) -> Statistics:
    if wanted.shuffle_blocks and split.statistics and split.statistics.fetches_too_much:
        raise Refused(
            f"a mean of {split.config.name} would be measured on samples from every block, which "
            "are more than --state-size holds; pass the values to the transform yourself"
        )
    if split.statistics is None:
        raise Refused(
            f"{split.config.name} has no split 'train' to compute a mean from; pass the values "
            "to the transform yourself"
        )
    return split.statistics


def _buckets(wanted: pb.Buckets) -> LengthGroups:
    if not 0 < wanted.block <= wanted.window or wanted.window % wanted.block:
        raise Refused("a bucket window must be a multiple of its block, and both above 0")
    if wanted.stripe > wanted.block or wanted.window >> 40:
        raise Refused("a bucket stripe must be at most its block, and a window below 2^40")
    groups = LengthGroups(wanted.window, wanted.block, wanted.across_passes, wanted.stripe)
    if (size := groups.sorted_at_once) > MAX_BUCKET_WINDOW:
        raise OverLimit(f"a bucket window of {size:,}; the limit is {MAX_BUCKET_WINDOW:,}")
    return groups
