"""Computes the digests that identify a split's data.

They serve two purposes. The content digest is the same for any copy of the data, so replicas and
checkpoints are compared by it. The local identity also covers where the files are and their stamps
(which version each file is), so this server keys its caches by it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from batchwire._shared.sequence_names import tokenizer_digest_name
from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.identity.content_digest import content_digest
from batchwire_server.catalog.path_expansion import expanded
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.runtime.validation import changed_keys
from batchwire_server.sources.base import Source, Stored
from batchwire_server.sources.blocks.block_source import blocks_of
from batchwire_server.state import State
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.listing_cache import Checkable
from batchwire_server.storage.locations import Location, resolved
from batchwire_server.storage.stored_file import ByteRange


@dataclass(frozen=True)
class Identity:
    """The digests that identify one split. Snapshots save these fields by name."""

    place: str
    """A digest of the resolved paths, the split's name, the format and the settings."""
    local: str
    """A digest of `place`, the user code and all files' stamps.

    It is the cache key of everything that is reused, and is never sent to a client.
    """
    files: str
    """Like `local`, but without `columns` and the stamps of list and table files."""
    content: str
    """The content digest, which is the same for every copy of the data."""
    is_whole: bool
    """True if the content digest covers every byte, and false if it only probes the data."""
    times: str
    """A digest of the files' modification times."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """A digest of each column that is served on request.

    `content` leaves these columns out, so that only the jobs which name a column depend on it.
    """

    def has_columns(self, digests: Mapping[str, str]) -> bool:
        """Return whether each of these columns has the given digest."""
        return all(self.columns.get(name) == digest for name, digest in digests.items())

    def holds_same_bytes(self, other: "Identity") -> bool:
        """Return whether the two identities stand for the same data.

        Probes can miss an edit. So if the content digest only probes the data, the modification
        times must be equal too.
        """
        return self.content == other.content and (self.is_whole or self.times == other.times)


def _everything_at(paths: Sequence[Location]) -> FileTable:
    listings = []
    for path in paths:
        if files.is_folder(path):
            listings += [files.list_files(path, *each) for each in files.tree(path)]
        else:
            listings.append(files.list_files(path.parent, "", [path.name]))
    return FileTable(listings)


def _times(stored: Stored) -> object:
    if isinstance(stored, FileTable):
        return fingerprint(stored.times)
    file = stored.file if isinstance(stored, ByteRange) else stored
    return file.original.version.modified


def data_files(config: DatasetConfig, split: str, source: Source) -> Sequence[Stored]:
    """Return the files that the split's samples are read from."""
    if source.files:
        return source.files
    found = expanded(config)
    return [_everything_at(found.splits.get(split, found.paths))]


def identify(
    config: DatasetConfig,
    split: str,
    source: Source,
    data: Sequence[Stored],
    indexed: Sequence[Checkable],
    state: State,
    known: Identity | None = None,
) -> Identity:
    """Compute a split's identity.

    `data` are the files of the samples, and `indexed` are the list and table files that were read.
    The data is read for its content digest only if neither `known`, a snapshot's identity, nor the
    state folder has a digest for the same files.
    """
    paths = config.splits.get(split, config.paths)
    watched = [*data, *source.label_files]
    where = list(map(resolved, paths))
    others = [*config.ignore, *map(repr, changed_keys(config.common).items())]
    others += ["blocks"] if blocks_of(source) else []
    place = fingerprint(config.format.name, where, split, repr(config.settings), *others)
    stamps = [source.fingerprint, source.stamp, [each.stamp for each in watched]]
    of_files, label = fingerprint(place, stamps), f"{config.name}/{split}"
    if known and known.files == of_files:
        content, is_whole = known.content, known.is_whole
    else:
        content, is_whole = state.remember_value(
            "digest", [place], stamps, lambda: content_digest(source, data, label)
        )
    columns = source.column_digests()
    local = fingerprint(place, stamps, [each.stamp for each in indexed], *columns.items())
    # Like a column, a tokenizer matters only to the jobs that use it.
    columns |= {tokenizer_digest_name(n): each.digest for n, each in source.tokenizers.items()}
    times = fingerprint(list(map(_times, watched)))
    return Identity(place, local, of_files, content, is_whole, times, columns)
