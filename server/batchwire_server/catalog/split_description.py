"""Builds the answers to DescribeDataset, which a trainer calls before its job begins."""

from collections.abc import Iterator, Sequence

from batchwire._shared.corrections import READER_REVISION
from batchwire._shared.fields import schema_to_wire
from batchwire._shared.message_text import shorten
from batchwire._shared.wire.protocol_version import PROTOCOL_VERSION
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.catalog.identity.snapshots import mark_as_used
from batchwire_server.catalog.jobs.member_builder import pick_of
from batchwire_server.catalog.jobs.subsets import pick_in
from batchwire_server.catalog.served_split import ServedSplit
from batchwire_server.pipeline.recipe import Recipe, apply_options, with_all_fields
from batchwire_server.runtime.user_code.code_digests import code_digest
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_source import blocks_of
from batchwire_server.sources.compat import accepted_fingerprints
from batchwire_server.sources.selection.picked_rows import naming

_CLASSES_PER_MESSAGE = 2000


def describe(split: ServedSplit, request: pb.DescribeDatasetRequest) -> tuple[pb.Split, Source]:
    """Return the split's description, and its source with the request's options applied."""
    mark_as_used(split.snapshot)
    options, pick = request.selection.options_json, pick_of(split.source, request)
    source = apply_options(split.source, options, pick)
    declared = Recipe(options, kinds=tuple(sorted(request.kinds.items())), pick=pick)
    with naming(split.label):
        whole = with_all_fields(split.source, declared) if request.kinds else source
        chosen = split.subsets.picked(whole, pick_in(request))
    is_known = request.fingerprint in accepted_fingerprints(source)
    described = pb.Split(
        name=split.name,
        dataset=split.config.name,
        format=split.format,
        samples=len(source),
        fingerprint=request.fingerprint if is_known else source.fingerprint,
        fields=schema_to_wire(source.schema),
        content_digest=split.identity.content,
        code_digest=code_digest(split.source.code, request.functions),
        packed=source.is_packed,
        file_stamps=split.file_digests.stamps,
        reader_revision=READER_REVISION,
        protocol_version=PROTOCOL_VERSION,
        on_request=[name for name in source.on_request if name in source.schema],
        column_digests=split.identity.columns,
    )
    described.subset_samples = chosen.subset.size
    if blocks := blocks_of(split.source):
        described.default_window = blocks.table.default_window
    return described, source


def class_messages(source: Source) -> Iterator[pb.DescribeDatasetResponse]:
    """Yield the source's class names, divided into messages of a bounded size."""
    for number, names in enumerate(_in_messages(source.classes)):
        start = number * _CLASSES_PER_MESSAGE
        ids = source.class_ids[start : start + len(names)]
        yield pb.DescribeDatasetResponse(classes=names, class_ids=ids)
    for field, classes in source.other_classes.items():
        for names in _in_messages(classes):
            yield pb.DescribeDatasetResponse(other_classes=pb.ClassNames(field=field, names=names))


def _in_messages(classes: Sequence[str]) -> Iterator[list[str]]:
    for start in range(0, len(classes), _CLASSES_PER_MESSAGE):
        yield [shorten(name, 1000) for name in classes[start : start + _CLASSES_PER_MESSAGE]]
