"""Combine the members of a mix into one dataset, one checkpoint identity and one request."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchwire._checkpoint.mixture_state import MemberState, MixState
from batchwire._checkpoint.state_dict import Identity
from batchwire._datasets import Dataset, Version
from batchwire._job.members import JobMember
from batchwire._settings.sampling_spec import saved_where
from batchwire._settings.specs import JobSpec
from batchwire.v1 import batchwire_pb2 as pb

# The fields of the Job message that each member sets for itself. The others apply to the whole mix.
_MEMBER_FIELDS = ("selection", "limit", "pick", *Version._fields)


def mixed_dataset(name: str, split: str, samples: int, members: Sequence[Dataset]) -> Dataset:
    """Describe a mix. It has the fields and classes on which all its members agree."""
    first = members[0]

    def if_all_agree(attribute: str) -> Any:
        value = getattr(first, attribute)
        agree = all(getattr(each, attribute) == value for each in members)
        return value if agree else type(value)()

    fields = {
        field_name: field
        for field_name, field in first.fields.items()
        if all(each.fields.get(field_name) == field for each in members)
    }
    return Dataset(
        name=name,
        split=split,
        format="mix",
        samples=samples,
        fingerprint=_joined([each.fingerprint for each in members]),
        fields=fields,
        classes=if_all_agree("classes"),
        content_digest=_joined([each.content_digest for each in members]),
        code_digest=_joined([each.code_digest for each in members]),
        other_classes=if_all_agree("other_classes"),
        class_ids=if_all_agree("class_ids"),
        members={each.name: each for each in members},
        on_request=[n for n in fields if any(n in each.on_request for each in members)],
    )


def mixed_identity(
    first: Identity, mix: Dataset, members: Sequence[JobMember], spec: JobSpec
) -> Identity:
    """Return the checkpoint identity of a mix, based on the identity of its first member."""
    sampling = dict(first.sampling or {})
    sampling.pop("where", None)  # It is saved for each member.
    if limit := spec.sampling.limit:  # The number of rows of a packed dataset may not reveal it.
        sampling["limit"] = limit
    if spec.by_blocks:
        sampling["shuffle_window"] = spec.shuffle_window  # With 0, each member has its default.
    return replace(
        first,
        sampling=sampling or None,
        samples=mix.samples,
        options={},  # The options, row lengths and file stamps are saved for each member.
        row_length=0,
        file_stamps="",
        fingerprint=mix.fingerprint,
        content_digest=mix.content_digest,
        code_digest=mix.code_digest,
        column_digests={
            f"{member.selection.dataset}/{column}": digest
            for member in members
            for column, digest in member.listing.version.column_digests.items()
        },
    )


def member_states(
    members: Sequence[JobMember], spec: JobSpec, batches: Sequence[int]
) -> tuple[MemberState, ...]:
    """Return each member's entry in a checkpoint, with its progress at zero.

    `batches` has each member's `MemberState.batches`.
    """
    return tuple(
        MemberState(
            name=member.selection.dataset,
            split=member.listing.dataset.split,
            quota=member.quota,
            samples=spec.sampling.count(member.listing),
            options=json.loads(member.selection.options_json),
            file_stamps=member.listing.file_stamps,
            where=saved_where(member.where),
            batches=count,
            row_length=member.listing.row_length,
            **member.listing.version._asdict(),
        )
        for member, count in zip(members, batches, strict=True)
    )


def mixed_request(requests: Sequence[pb.Job], state: MixState) -> pb.Job:
    """Combine the requests that the members would make alone into the request for their mix."""
    changes = [pb.ShareChange(position=at, quotas=quotas) for at, quotas in state.changes]
    job = pb.Job(mix=pb.Mix(origin=state.origin, changes=changes))
    job.MergeFrom(_with_fields(requests[0], of_a_member=False))
    for request, member in zip(requests, state.members, strict=True):
        own = _with_fields(request, of_a_member=True)
        if member.carried:
            own.carried.CopyFrom(pb.CarriedPass(**member.carried._asdict()))
        job.mix.members.add(job=own, quota=member.quota, start=member.start)
    return job


def _with_fields(request: pb.Job, of_a_member: bool) -> pb.Job:
    fields = {field.name: value for field, value in request.ListFields()}
    return pb.Job(**{n: v for n, v in fields.items() if (n in _MEMBER_FIELDS) == of_a_member})


def _joined(digests: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:32] if any(digests) else ""
