"""Tokenises the files of each split, and joins their tokens into a corpus.

The formats `documents` and `chats` differ only in their `Encoder`, and in the parts that they find.
"""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire_server.errors import SetupError
from batchwire_server.formats.documents import token_cache
from batchwire_server.formats.documents.document_metadata import DocumentMetadata
from batchwire_server.formats.documents.document_splits import USUAL_COLUMN, rows_by_split
from batchwire_server.formats.documents.token_cache import Encoder, Piece, Shard
from batchwire_server.runtime import work_parts
from batchwire_server.runtime.arrays import fingerprint
from batchwire_server.runtime.processes.parallel import parallel_map
from batchwire_server.sources.base import Splits
from batchwire_server.sources.layout.split_names import split_named
from batchwire_server.sources.packing import Corpus, write_offsets
from batchwire_server.state import State
from batchwire_server.storage import local_copies
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.locations import Location, paths_within
from batchwire_server.storage.stored_file import StoredFile

_SHARD_COUNT_AND_ENDINGS = re.compile(
    r"-of-\d+|(\.(jsonl?|ndjson|parquet|arrow|gz|zstd?|bz2|xz))+$"
)
_SKIPPED_IN_NOTE = 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorpusSettings:
    """The configuration keys that `documents` and `chats` share."""

    tokenizer: Location | str = ""
    """A file, a folder, or a name on the Hugging Face Hub."""
    end_token: str | None = None
    """The token to append to each document. None means the tokenizer's own, and "" means none."""
    bad_unicode: Literal["refuse", "replace"] = "refuse"
    bad_documents: Literal["refuse", "skip"] = "refuse"
    split_column: str | None = None
    """The field that names each document's split, or "" for none.

    None means `split`, if the dataset is given by `path` and its documents have that field.
    """


class Part(NamedTuple):
    """One file of many documents, or one table of files that are a document each."""

    stored: StoredFile | FileTable
    shards: list[Shard]
    pieces: Sequence[Piece] = ()
    members: NDArray[np.bool_] | None = None
    """A mask of the documents that are in this split, or None if all of them are."""

    @property
    def documents(self) -> int:
        return sum(len(piece.lengths) for piece in self.pieces)

    @property
    def is_empty(self) -> NDArray[np.bool_]:
        """Whether each document has no tokens, as one that was skipped."""
        lengths = [np.zeros(0), *(piece.lengths.loaded() for piece in self.pieces)]
        return ~np.concatenate(lengths).astype(bool)

    def named_counts(self) -> Iterator[tuple[str, int]]:
        """Yield each file's name, and its number of documents."""
        if isinstance(table := self.stored, FileTable):
            yield from ((table.names[number], 1) for number in range(len(table)))
        else:
            yield _SHARD_COUNT_AND_ENDINGS.sub("", table.name), self.documents


class TokenisedSplit(NamedTuple):
    """One split's corpus, with what else its source needs."""

    corpus: Corpus
    content: str
    """A digest of the documents, for the fingerprint."""
    files: list[StoredFile | FileTable]
    pieces: list[Piece]
    note: str
    """A warning for trainers about the documents that were skipped, or "" if there are none."""


def _pieces(
    shards: Sequence[Shard], place: Location, encoder: Encoder, state: State
) -> list[list[Piece]]:
    tokenise = functools.partial(token_cache.tokenised, encoder, state, sum(s.size for s in shards))
    return list(parallel_map(tokenise, shards, f"tokenising {place}", "files"))


def _tokenised(
    parts: Sequence[Part], place: Location, encoder: Encoder, state: State
) -> list[Part]:
    shards = [shard for part in parts for shard in part.shards]
    by_shard = iter(_pieces(shards, place, encoder, state))
    parts = [
        part._replace(pieces=[*itertools.chain(*itertools.islice(by_shard, len(part.shards)))])
        for part in parts
    ]
    pieces = [piece for part in parts for piece in part.pieces]
    causes = [cause for piece in pieces for cause in piece.causes]
    if not any(len(piece.tokens) for piece in pieces):
        raise SetupError(
            f"{place} holds no text" + (f" that can be read. {causes[0]}" if causes else "")
        )
    for cause in causes[: token_cache.MAX_LISTED]:
        log.warning("skipping %s", cause)
    if count := sum(piece.skipped for piece in pieces):
        log.warning("%s: skipped %s documents in all", place, f"{count:,}")
    return parts


def _divided(
    splits: dict[str, list[Part]], column: str | None, skips: bool, state: State
) -> dict[str, list[Part]]:
    """Divide the parts into splits by a column.

    If no column is named, the column `split` divides `train`, provided that it has several values
    and that one of them is a usual name for a split.
    """
    parts = [(name, part) for name, own in splits.items() for part in own]
    asked = [part for name, part in parts if column or name == "train"]
    stored = [part.stored for part in asked if isinstance(part.stored, StoredFile)]
    left_out = [p.is_empty for p in asked if isinstance(p.stored, StoredFile)] if skips else None
    if column and len(stored) < len(parts):
        raise SetupError("split_column needs JSON Lines, Parquet or Arrow files, not plain text")
    found = rows_by_split(stored, column or USUAL_COLUMN, bool(column), left_out, state)
    named = {name for each in found for name in each}
    if not column and not (len(named) > 1 and any(map(split_named, named))):
        return splits
    members_in = dict(zip(map(id, stored), found, strict=True))
    divided: dict[str, list[Part]] = {}
    for name, part in parts:
        own: Mapping[str, Any] = members_in.get(id(part.stored)) or {name: None}
        for split, members in own.items():
            is_whole = members is None or members.all()
            divided.setdefault(split, []).append(
                part._replace(members=None if is_whole else members)
            )
    return divided


def _paths(parts: Sequence[Part]) -> Iterator[str]:
    """Yield the path of each file within the dataset."""
    shards = [part.stored for part in parts if isinstance(part.stored, StoredFile)]
    within = iter(paths_within([file.original.address for file in shards]))
    for part in parts:
        is_table = isinstance(part.stored, FileTable)
        yield from (name for name, _ in part.named_counts()) if is_table else [next(within)]


def _skipping_note(parts: Sequence[Part]) -> str:
    if not (count := sum(piece.skipped for part in parts for piece in part.pieces)):
        return ""
    causes = (  # Trainers do not get to see the server's folders.
        cause.removeprefix(part.shards[0].label.rpartition("/")[0] + "/")
        for part in parts
        for piece in part.pieces
        for cause in piece.causes
    )
    shown = "; ".join(each.rstrip(".") for each in itertools.islice(causes, _SKIPPED_IN_NOTE))
    return (
        f"{count:,} documents in the split's files cannot be read, and are left out. The server's "
        f"log lists them. They begin with: {shown}"
    )


def _joined(
    parts: Sequence[Part], encoder: Encoder, text_field: str, state: State
) -> TokenisedSplit:
    pieces = [piece for part in parts for piece in part.pieces]
    names, counts = map(list, zip(*(pair for p in parts for pair in p.named_counts()), strict=True))
    sizes = [(len(piece.tokens), piece.checksums) for piece in pieces]
    content = fingerprint(encoder.tokenizer.meaning, names, counts, sizes)

    def write(target: IO[bytes]) -> None:
        write_offsets((piece.lengths.loaded() for piece in pieces), target)

    shards = [shard for part in parts for shard in part.shards]
    subject = fingerprint([shard.subject for shard in shards], encoder.digest)
    what = f"indexing {shards[0].label}"
    offsets = local_copies.derived_file("offsets", [subject], content, what, write, state)
    tokens = [piece.tokens for piece in pieces]
    corpus = Corpus(tokens, offsets, names, counts, subject, content, _paths(parts))
    files_and_counts = [(part.stored, part.documents) for part in parts]
    corpus.metadata = DocumentMetadata(files_and_counts, text_field, state)
    if any(part.members is not None for part in parts):
        members = [np.ones(p.documents, bool) if p.members is None else p.members for p in parts]
        corpus = corpus.only(np.flatnonzero(np.concatenate(members)))
        content = fingerprint(content, *members)
    note = _skipping_note(parts)
    return TokenisedSplit(corpus, content, [part.stored for part in parts], pieces, note)


def tokenised_splits(
    splits: Splits,
    parts_at: Callable[[Location], Iterable[Part]],
    encoder: Encoder,
    settings: CorpusSettings,
    text_field: str,
    state: State,
) -> dict[str, TokenisedSplit]:
    """Tokenise the parts at each split's paths, and divide them by `settings.split_column`."""
    parts = {n: [part for path in paths for part in parts_at(path)] for n, paths in splits.items()}
    if work_parts.is_divided():
        shards = [shard for own in parts.values() for part in own for shard in part.shards]
        _pieces(work_parts.own(shards), next(iter(splits.values()))[0], encoder, state)
        raise work_parts.PartDone
    parts = {name: _tokenised(own, splits[name][0], encoder, state) for name, own in parts.items()}
    if settings.split_column != "":
        parts = _divided(parts, settings.split_column, settings.bad_documents == "skip", state)
    return {name: _joined(own, encoder, text_field, state) for name, own in parts.items()}
