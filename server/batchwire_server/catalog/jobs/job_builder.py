"""Builds a job from a trainer's request.

A job has one member for each of its datasets: several for a mix, and otherwise one.
`member_builder.py` prepares each member. This module divides a mix's request among its members, and
checks that their samples fit into one batch.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from batchwire._shared.batch_order import BATCH_POSITIONS
from batchwire._shared.limits import MAX_MIX_DATASETS, MAX_MIX_PERIOD, MAX_SHARE_CHANGES
from batchwire._shared.message_text import shorten
from batchwire._shared.mixture_schedule import MixtureSchedule, with_changes
from batchwire.transforms._containers import functions_called
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.jobs.member_builder import PreparedMember, prepare_member
from batchwire_server.catalog.jobs.uploads import Upload
from batchwire_server.catalog.served_split import ServedSplit
from batchwire_server.engine.messages import Job, Member
from batchwire_server.errors import OverLimit, Refused
from batchwire_server.pipeline.mixture_checks import check_same_meanings
from batchwire_server.pipeline.mixture_plan import (
    SOURCE,
    check_same_names,
    member_fields,
    mixed_plan,
)
from batchwire_server.pipeline.output_fields import STORED
from batchwire_server.pipeline.planner import Plan
from batchwire_server.pipeline.recipe import build_transforms
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.runtime.user_code.code_digests import code_digest

_MAX_START = 1 << 62


_DECODING = 4  # A stored byte counts this many times if it has to be decoded.
_USER_CODE_BYTES = 16 << 10  # User code has an unknown cost, and counts as a sample of this size.


class PreparedJob(NamedTuple):
    """A job that has been checked against its data, and is ready for the scheduler."""

    job: Job
    plan: Plan
    """The layout of the job's batches."""
    members: list[PreparedMember]
    read_bytes: int
    """A rough measure of a sample's cost, from its stored size in the costliest member."""


def _read_bytes(member: PreparedMember) -> int:
    source = member.plan.source
    has_user_code = source.runs_user_code or bool(member.member.recipe.output_schemas)
    stored = source.stored_bytes // max(1, len(source))
    return max(stored * (_DECODING if member.plan.cached else 1), _USER_CODE_BYTES * has_user_code)


def member_requests(wanted: pb.Job) -> list[pb.Job]:
    """Return what a job asks of each of its datasets. Raises Refused for a malformed mix."""
    if not wanted.HasField("mix"):
        return [wanted]
    members = wanted.mix.members
    if len(members) > MAX_MIX_DATASETS:
        raise OverLimit(f"a mix of {len(members):,} datasets; the limit is {MAX_MIX_DATASETS}")
    changes, positions = wanted.mix.changes, [each.position for each in wanted.mix.changes]
    if len(changes) > MAX_SHARE_CHANGES:
        raise OverLimit(f"{len(changes):,} changes of shares; the limit is {MAX_SHARE_CHANGES}")
    if positions != sorted(set(positions)) or any(len(c.quotas) != len(members) for c in changes):
        raise Refused("the changes of a mix must ascend, and each needs a quota for every member")
    for quotas in ([member.quota for member in members], *(each.quotas for each in changes)):
        if not 0 < sum(quotas) <= MAX_MIX_PERIOD:
            raise Refused(f"the quotas of a mix must add up to between 1 and {MAX_MIX_PERIOD:,}")
    if wanted.HasField("batching") and any(
        m.start > _MAX_START // BATCH_POSITIONS for m in members
    ):
        raise Refused("with batching, the start of a mix's member must be at most 2^42")
    if any(member.start > _MAX_START for member in members):
        raise Refused("the start of a mix's member must be at most 2^62")
    if wanted.weights.sample_count or wanted.HasField("buckets") or wanted.repeats > 1:
        raise Refused("a mix cannot be combined with weights by sample, repeats or buckets")
    if wanted.HasField("indices") or wanted.HasField("carried"):
        raise Refused("a mix cannot have indices, or a carried pass for all its members")
    common = pb.Job()
    common.CopyFrom(wanted)
    common.ClearField("mix")
    common.ClearField("selection")
    common.fields[:] = member_fields(wanted.fields)
    if wanted.fields:
        common.ragged[:] = [SOURCE if n == STORED + SOURCE else n for n in wanted.ragged]
    return [_merged(common, member.job) for member in members]


def _merged(common: pb.Job, own: pb.Job) -> pb.Job:
    """Return the mix's common request, with the fields that one member may set for itself."""
    allowed = ("selection", "fingerprint", "content_digest", "code_digest", "column_digests")
    allowed_picks = ("limit", "pick", "subset", "key_subset", "position_subset", "carried")
    for field, _ in own.ListFields():
        if field.name not in (*allowed, *allowed_picks):
            raise Refused(f"a member of a mix cannot have its own {field.name}")
    merged = pb.Job()
    merged.CopyFrom(common)
    merged.MergeFrom(own)
    return merged


def prepare_job(splits: Sequence[ServedSplit], wanted: pb.Job, upload: Upload) -> PreparedJob:
    """Check a request and build its job, or raise Refused.

    `splits` has the split for each of `member_requests(wanted)`.
    """
    if wanted.HasField("mix"):
        return _prepare_mix(splits, wanted)
    only = prepare_member(splits[0], wanted, upload)
    return PreparedJob(_job_of([only.member], splits, wanted), only.plan, [only], _read_bytes(only))


def _job_of(members: Sequence[Member], splits: Sequence[ServedSplit], wanted: pb.Job) -> Job:
    return Job(
        members[0].label,
        tuple(members),
        wanted.seed,
        replace_bad=wanted.replace_bad,
        reads_far_ahead=any(split.source.waits_for_samples for split in splits),
    )


def _prepare_mix(splits: Sequence[ServedSplit], wanted: pb.Job) -> PreparedJob:
    requests = member_requests(wanted)
    prepared = [_prepare_in_mix(*pair) for pair in zip(splits, requests, strict=True)]
    plans = [(each.member.label, each.plan) for each in prepared]
    check_same_names(plans)
    check_same_meanings(plans)
    plan = mixed_plan(plans, tuple(wanted.fields))
    if plan.batch:
        _check_same_collation(splits, prepared[0].member)
    # Members with equal recipes share one object, so that each task's pickle holds it once.
    recipes = {each.member.recipe: each.member.recipe for each in prepared}
    members = [
        member._replace(recipe=recipes[member.recipe], draw_seed=_draw_seed(wanted.seed, split))
        for (member, *_), split in zip(prepared, splits, strict=True)
    ]
    shares = wanted.mix.members
    quotas, starts = tuple(each.quota for each in shares), tuple(each.start for each in shares)
    changes = tuple((each.position, tuple(each.quotas)) for each in wanted.mix.changes)
    job = _job_of(members, splits, wanted)._replace(
        label=shorten(" + ".join(split.config.name for split in splits), 100),
        schedule=with_changes(MixtureSchedule(quotas, wanted.mix.origin, starts), changes),
        mix_fields=tuple(wanted.fields),
    )
    return PreparedJob(job, plan, prepared, max(map(_read_bytes, prepared)))


def _prepare_in_mix(split: ServedSplit, wanted: pb.Job) -> PreparedMember:
    """Prepare one member of a mix. Any refusal names the member's dataset."""
    try:
        return prepare_member(split, wanted, may_measure=False)
    except Refused as error:
        if split.label in str(error):
            raise
        raise type(error)(f"{split.label}: {error}", error.traceback) from None


def _check_same_collation(splits: Sequence[ServedSplit], first: Member) -> None:
    """Refuse a mix whose datasets have different code for the collate function."""
    functions = functions_called(build_transforms(first.recipe)[-1:])
    for split in splits[1:]:
        if code_digest(split.steps, functions) != code_digest(splits[0].steps, functions):
            raise Refused(
                f"cannot mix {splits[0].label} and {split.label}: one function collates the whole "
                "batch, and they have different code for it. Give both the same `modules`."
            )


def _draw_seed(seed: int, split: ServedSplit) -> int:
    """Return the seed for the random transforms of one member of a mix.

    With the job's own seed, members with equal shares would get equal crops side by side in a
    batch. Checkpoints rely on this formula.
    """
    named = f"{seed}/{split.label}".encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(named, digest_size=8).digest(), "little")


def joined_digest(digests: Sequence[str]) -> str:
    """Combine the members' digests into one. A single member's digest is returned unchanged."""
    return fingerprint(list(digests)) if len(digests) > 1 and any(digests) else digests[0]
