"""Detects sharded containers (Parquet, Arrow, WebDataset, TFRecord and MDS) and token files."""

import re
from collections.abc import Iterator, Mapping

from batchwire_server.discovery.completeness import (
    ARRAY_TYPES,
    MAX_ILLUSTRATIONS,
    MEDIA_TYPES,
    beside_train,
    only_subfolder,
)
from batchwire_server.discovery.detectors import hub
from batchwire_server.discovery.survey import Candidate, Survey
from batchwire_server.formats.documents.document_files import ARROW, JSON_LINES, PARQUET, fields_of
from batchwire_server.formats.shards.mds import MdsFormat
from batchwire_server.formats.shards.tfrecord import TFRecordFormat
from batchwire_server.formats.shards.webdataset import WebDatasetFormat
from batchwire_server.formats.text.characters import TextFormat
from batchwire_server.formats.text.tokens import TokensFormat
from batchwire_server.sources.layout import unsupported_formats
from batchwire_server.sources.layout.media_types import RECORDINGS
from batchwire_server.sources.layout.sharded_format import ShardKind
from batchwire_server.sources.layout.split_names import split_of_folder
from batchwire_server.storage import files
from batchwire_server.storage.containers.mds import INDEX

TOKENS, _MDS = TokensFormat(), MdsFormat()
CONTAINERS: dict[ShardKind, str] = {
    PARQUET: "Parquet files",
    ARROW: "Arrow files",
    WebDatasetFormat(): "tar files",
    TFRecordFormat(): "TFRecord files",
}
_IMG2DATASET_STATS = re.compile(r"\d+_stats\.json")
_NO_CORPUS = (".csv", ".tsv", ".tar", ".tfrecord", ".tfrecords", ".mdb", *MEDIA_TYPES)
_CORPUS = (".jsonl", ".ndjson", ".parquet", ".arrow", ".bin", ".gz", ".zst")
_SAVED_TO_DISK = ("dataset_dict.json", "state.json")


def detect_mds(survey: Survey) -> Iterator[Candidate]:
    """Yield an `mds` candidate if there are MDS shards, or if the path is their index."""
    root = survey.root
    if root.name == INDEX and not files.is_folder(root):
        is_found = any(any(map(_MDS.is_shard, names)) for _, names in files.walk(root.parent))
    else:
        is_found = _has_any(_MDS, survey)
    if is_found:
        # MosaicML's cache may hold a shard both as it was downloaded and unpacked.
        copies = ["*.mds.*"] if survey.count([".mds"]) else []
        yield Candidate({"format": "mds"}, "it has MDS shards", companions(survey, *copies))


def refuse_unreadable(survey: Survey) -> list[Candidate]:
    """Raise SetupError if the path is in a known but unsupported format. Suggest nothing."""
    unsupported_formats.refuse_unreadable(survey.root)
    return []


def is_at_top(kind: ShardKind, survey: Survey) -> bool:
    """Return whether the path is a shard of this kind, or has such shards in a usual place."""
    root = survey.root
    return bool(kind.top_folder(root)) if files.is_folder(root) else kind.is_shard(root.name)


def is_below(kind: ShardKind, survey: Survey) -> bool:
    """Return whether there are shards of this kind at any depth.

    Shards in a wrapped folder do not count, because that folder gets a survey of its own.
    """
    if (inner := only_subfolder(survey)) and not split_of_folder(inner.name):
        return False
    return _has_any(kind, survey)


def _has_any(kind: ShardKind, survey: Survey) -> bool:
    endings = {files.extension(f"a{each}") for each in kind.endings}
    return any(any(map(kind.is_shard, group.names)) for group in survey.of_type(endings))


def companions(survey: Survey, *globs: str) -> list[str]:
    """Return the globs, plus globs for the folders next to `train/` that name no split.

    If the configuration names a file or several paths, all unread files count as companions.
    """
    return [*globs, *beside_train(survey)] if survey.is_one_folder else ["*"]


def wants_tokens(survey: Survey) -> bool:
    """Return whether the configuration asks for a corpus that is tokenised once.

    For media, CSV files or shards, a tokenizer is instead for jobs that use Tokenize.
    """
    if "text_field" in survey.keys or "chat_template" in survey.keys:
        return True
    if "tokenizer" not in survey.keys or isinstance(survey.keys["tokenizer"], Mapping):
        return False
    if survey.count(MEDIA_TYPES) > MAX_ILLUSTRATIONS:
        return False
    tars = survey.pick_files([".tar"], 1)
    if tars and tars[0].stem.isdigit():  # img2dataset writes a Parquet file beside each shard.
        return False
    others = survey.count(_NO_CORPUS)
    return not others or bool(survey.count(_CORPUS)) or survey.count([".txt"]) > others


def detect(survey: Survey) -> Iterator[Candidate]:
    """Yield candidates for each kind of container that is present."""
    for group in survey.of_type([".json"]):
        if "index.json" in group.names:
            unsupported_formats.refuse_unreadable(group.root / group.folder)
    if wants_tokens(survey):
        return
    kinds = [kind for kind in CONTAINERS if is_at_top(kind, survey)]
    saved = files.named(survey.root, _SAVED_TO_DISK.__contains__)
    if any(each.name == "dataset_dict.json" for each in saved):
        kinds = [ARROW]
    kinds = kinds or (
        [] if _has_other_data(survey) else [k for k in CONTAINERS if is_below(k, survey)]
    )
    if made := _img2dataset(survey, kinds):
        yield made
        return
    both = " and ".join(kind.name for kind in kinds)
    doubt = f"it holds both {both} shards, and only one kind can be served" * (len(kinds) > 1)
    for kind in kinds:
        reason = f"it has {CONTAINERS[kind]}"
        if survey.is_one_folder:
            yield from hub.candidates(survey, kind, kind.name, reason)
        unlisted = "*.arrow" if saved else "*cache-*.arrow"
        yield Candidate({"format": kind.name}, reason, companions(survey, unlisted), doubt)


def _has_other_data(survey: Survey) -> bool:
    """Return whether there is text, audio or arrays. Nested shards are then no evidence."""
    has_text = any(is_at_top(kind, survey) for kind in (TextFormat(), JSON_LINES, TOKENS))
    return has_text or bool(survey.count(RECORDINGS.extensions | ARRAY_TYPES))


def _img2dataset(survey: Survey, kinds: list[ShardKind]) -> Candidate | None:
    """Return a candidate for the output of img2dataset, or None.

    img2dataset writes a Parquet file for each shard. It has a row for every URL, including those
    that failed to download.
    """
    tables = survey.pick_files([".parquet"], 1) if PARQUET in kinds and len(kinds) < 3 else []
    if not tables or not tables[0].stem.isdigit():
        return None
    has_stats = files.named(tables[0].parent, _IMG2DATASET_STATS.fullmatch)
    reason, stats = "it has the shards that img2dataset writes", "*[0-9]_stats.json"
    if len(kinds) == 1 and not has_stats:
        return None
    columns = fields_of(files.stored(tables[0]))
    if len(kinds) > 1 and (has_stats or {"key", "status"} <= columns.keys()):
        return Candidate({"format": kinds[1].name}, reason, [stats, "*[0-9].parquet"])
    if len(kinds) == 1 and "status" in columns and columns.keys() & {"jpg", "png", "webp"}:
        fields = [name for name in columns if name not in ("error_message", "exif")]
        keys = {"format": "parquet", "fields": fields, "keep": {"status": "success"}}
        return Candidate(keys, reason, [stats])
    return None


def detect_tokens(survey: Survey) -> Iterator[Candidate]:
    """Yield a `tokens` candidate if there are files of token ids.

    Many other files also end in .bin. So files in subfolders count only if there is an .idx file,
    or if the configuration has the key `dtype`.
    """
    if "text_field" in survey.keys or (wants_tokens(survey) and is_at_top(JSON_LINES, survey)):
        return
    is_told = "dtype" in survey.keys and (wants_tokens(survey) or is_below(TOKENS, survey))
    if (
        is_told
        or is_at_top(TOKENS, survey)
        or (survey.count([".idx"]) and is_below(TOKENS, survey))
    ):
        reason = "it has files of token ids"
        yield Candidate({"format": "tokens"}, reason, companions(survey, "*.idx"))
