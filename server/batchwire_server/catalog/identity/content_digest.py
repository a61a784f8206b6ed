"""Computes the content digest, which shows whether two copies of a split hold the same bytes.

Replicas and checkpoints are compared by this digest, so it does not depend on where the data is or
when it was written. Up to 1 GiB, every byte is hashed. Above that, the digest covers the files'
sizes and 1,024 probes, which are small ranges from all over the data. Label files are always hashed
in full.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from batchwire._shared.draws import hash_of
from batchwire._shared.wire.block_digests import of_blocks
from batchwire_server.errors import BadSample
from batchwire_server.runtime.arrays import Indices, PartIndex, fingerprint
from batchwire_server.runtime.processes.parallel import in_ranges, parallel_map
from batchwire_server.sources.base import RecordStore, Source, Stored
from batchwire_server.sources.blocks.block_source import blocks_of
from batchwire_server.sources.compat import accepted_fingerprints
from batchwire_server.storage.bulk_reads import read_ranges
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.stored_file import ByteRange, StoredFile

# Checkpoints hold the digest, so none of these constants may change.
WHOLE_UP_TO = 1 << 30
_PROBES, _PROBE_BYTES = 1024, 1 << 14
_BLOCK_BYTES, _RECORDS_PER_BLOCK = 1 << 22, 64


def _ranges_in(stored: FileTable | ByteRange, first: int) -> Iterable[ByteRange]:
    if isinstance(stored, FileTable):
        return map(stored.whole, range(first, len(stored)))
    return [stored]


def _digest_of(pieces: Sequence[ByteRange]) -> str:
    hashed = hashlib.sha256()
    for data in read_ranges(pieces):
        hashed.update(data)
    return hashed.hexdigest()


class JoinedFiles:
    """A split's files laid end to end, and addressed as one sequence of bytes.

    Its length is the total number of bytes.
    """

    def __init__(self, stored: Sequence[Stored]) -> None:
        self._stored = [each.whole if isinstance(each, StoredFile) else each for each in stored]
        sizes = [s.sizes if isinstance(s, FileTable) else [s.size] for s in self._stored]
        self._owners = PartIndex([len(each) for each in sizes])
        # One table's sizes are not copied, as it may have many millions.
        joined = sizes[0] if len(sizes) == 1 else np.concatenate([np.zeros(0, np.int64), *sizes])
        self.sizes: Indices = np.asarray(joined, np.int64)
        self._files = PartIndex(self.sizes)

    def __len__(self) -> int:
        return len(self._files)

    @property
    def times(self) -> Indices:
        """Each file's modification time, or the hash of its ETag."""
        times = [
            each.times if isinstance(each, FileTable) else [each.file.original.version.modified]
            for each in self._stored
        ]
        return np.concatenate([np.zeros(0, np.int64), *times])

    def name(self, file: int) -> str:
        """Return the name of the file with this number."""
        owner, number = self._owners.find(file)
        stored = self._stored[owner]
        return stored.relative_name(number) if isinstance(stored, FileTable) else stored.file.name

    def digest_ranges(self, ranges: Sequence[range], what: str) -> list[str]:
        """Return a digest for each range of file numbers, which covers all bytes of those files.

        `what` is the label of the progress bar.
        """
        starts = self._files.starts
        spans = [range(starts[each.start], starts[each.stop]) for each in ranges]
        blocks = [
            [span[part.start : part.stop] for part in in_ranges(len(span), _BLOCK_BYTES)]
            for span in spans
        ]
        found = iter(list(parallel_map(self.digest, [*itertools.chain(*blocks)], what, "parts")))
        return [fingerprint(list(itertools.islice(found, len(each)))) for each in blocks]

    def digest(self, byte_span: range) -> str:
        """Return the digest of a range of the joined bytes."""
        return _digest_of(list(self.pieces(byte_span)))

    def pieces(self, byte_span: range) -> Iterator[ByteRange]:
        """Yield the ranges in the individual files that make up a range of the joined bytes."""
        left, (file, offset) = len(byte_span), self._files.find(byte_span.start)
        owner, number = self._owners.find(file)
        while left:
            for whole in _ranges_in(self._stored[owner], number):
                if size := min(left, whole.size - offset):
                    yield ByteRange(whole.file, whole.offset + offset, size)
                left, offset = left - size, 0
                if not left:
                    return
            owner, number = owner + 1, 0


def _probe_starts(length: int, seed: str) -> list[int]:
    """Return where the probes start, with one in each equal part of `length`.

    The offsets are pseudo-random, so that they do not line up with a regular layout of the data.
    """
    part = length // _PROBES
    within = hash_of(int(seed[:15], 16), np.arange(_PROBES)) % np.uint64(part)
    return [number * part + offset for number, offset in enumerate(within.tolist())]


def _digest_of_files(
    stored: Sequence[Stored], whole: bool, seed: str, what: str
) -> tuple[str, bool]:
    """Return the files' digest, and whether it covers every byte. `whole` forces it to."""
    joined = JoinedFiles(stored)
    if whole := whole or len(joined) <= WHOLE_UP_TO:
        byte_spans = in_ranges(len(joined), _BLOCK_BYTES)
        digests = list(parallel_map(joined.digest, byte_spans, what, "parts")) if byte_spans else []
    else:
        # The probes are located in this process, so that no helper needs a copy of a large index.
        starts = _probe_starts(len(joined), seed)
        byte_spans = [range(start, min(start + _PROBE_BYTES, len(joined))) for start in starts]
        probes = [list(joined.pieces(each)) for each in byte_spans]
        digests = list(parallel_map(_digest_of, probes, what, "parts"))
    return fingerprint(joined.sizes, digests), whole


def _digest_of_block(store: RecordStore, indices: range) -> str:
    def record(index: int) -> bytes | None:
        try:
            return store.record(index)
        except BadSample:
            return None  # The bad sample is reported when a trainer reaches it.

    return fingerprint(*map(record, indices))


def digest_records(store: RecordStore, what: str, parts: Sequence[range] | None = None) -> str:
    """Return a digest of these ranges of records, or by default of all."""
    parts = in_ranges(len(store), _RECORDS_PER_BLOCK) if parts is None else parts
    digests = parallel_map(functools.partial(_digest_of_block, store), parts, what, "parts")
    return fingerprint(list(digests))


def _digest_of_records(store: RecordStore, seed: str, what: str) -> tuple[str, bool]:
    """Return the digest of a database's records, and whether it covers all of them."""
    if len(store) <= _PROBES or len(store) * len(store.record(0)) <= WHOLE_UP_TO:
        return digest_records(store, what), True
    probes = [range(start, start + 1) for start in _probe_starts(len(store), seed)]
    return digest_records(store, what, probes), False


def content_digest(source: Source, data: Sequence[Stored], label: str) -> tuple[str, bool]:
    """Return the split's content digest, and whether it covers every byte.

    `data` are the files that the samples are read from. `label` names the split in the progress
    bar.
    """
    # The fingerprint covers what was read from lists and tables, however they were saved.
    names_and_labels = accepted_fingerprints(source)[0]
    seed, what = fingerprint(names_and_labels), f"reading {label} for its digest"
    if isinstance(source, RecordStore):
        samples, whole = _digest_of_records(source, seed, what)
    else:
        samples, whole = _digest_of_files(data, False, seed, what)
    labels, _ = _digest_of_files(source.label_files, True, seed, what)
    digest = fingerprint(names_and_labels, samples, labels)
    return of_blocks(digest) if blocks_of(source) else digest, whole
