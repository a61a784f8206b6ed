"""Decides whether a candidate configuration explains all the files of a dataset.

Discovery serves a candidate without asking only if it leaves out nothing that could hold samples,
labels or splits. Otherwise a wrong guess could silently drop data, or train on a test set.

An unread file is acceptable if it is harmless, like a README, or if it is a companion, which is a
file that the candidate's layout is known to include. `find_omission` judges the rest. The detectors
share several of the helpers here.
"""

import glob
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from batchwire_server.discovery.survey import Files, Survey, folder_address, pick_files, with_stems
from batchwire_server.discovery.unread_files import FileSet, filter_files, with_names
from batchwire_server.sources import Source
from batchwire_server.sources.layout import media_types
from batchwire_server.sources.layout.media_types import IMAGES, RECORDINGS, VIDEOS, Media
from batchwire_server.sources.layout.split_names import (
    is_usual_split_folder,
    split_named,
    split_of_folder,
    split_of_path,
)
from batchwire_server.storage import files
from batchwire_server.storage.locations import Location
from batchwire_server.storage.tables import list_files

MEDIA = (IMAGES, VIDEOS, RECORDINGS)
MEDIA_TYPES = media_types.MEDIA_TYPES
SHARD_TYPES = {".parquet", ".arrow", ".tfrecord", ".tfrecords", ".record", ".tar", ".mds"}
ARRAY_TYPES = {".npy", ".npz", ".bin", ".h5", ".hdf5", ".flo", ".dcm", ".nii", ".exr"}
TABLE_TYPES = {".csv", ".tsv", ".txt", ".lst", ".list", ".json", ".jsonl", ".ndjson"}
MAX_ILLUSTRATIONS = 8

_HARMLESS_NAMES = re.compile(
    r"readme|licen[sc]e|copying|citation|changelog|dataset_info|requirements|(md5|sha\d*|check)_?sum",
    re.IGNORECASE,
)
_HARMLESS_TYPES = {
    *(".md", ".rst", ".pdf", ".html", ".bib"),
    *(".py", ".ipynb", ".sh", ".m", ".r", ".lua", ".c", ".cpp", ".h", ".toml"),
    *(".md5", ".sha1", ".sha256", ".cache", ".lock", ".log"),
    *(".zip", ".rar", ".7z"),
}
_ARCHIVE = re.compile(r"(?i)(.*)\.(tgz|tar(\.(gz|bz2|xz|zst))?)")
_NUMBERED = re.compile(r"(^|[-_.])\d{3,}$")
_ILLUSTRATION_FOLDERS = {"", "assets", "doc", "docs", "figs", "figures", "examples", "previews"}
_BETWEEN_CELLS = re.compile(r"""[\s,;|"':\[\]{}]+""")
_RESULTS = re.compile(r"(?i)log|result|metric|score|history")
_MAX_TABLES, _MAX_LOOKED_UP = 32, 32
_MAX_STRAYS = 0.1  # as a fraction of the files that are served


def is_harmless(name: str) -> bool:
    """Return whether a file's name shows that it is not data.

    Harmless files are documentation, code, checksums, caches, and the archive that the data came
    in. A tar file that is numbered like a shard is not harmless.
    """
    if archive := _ARCHIVE.fullmatch(name):
        return not _NUMBERED.search(archive[1])
    extension = files.extension(name)
    is_text = extension in ("", ".txt", ".json", ".cff")
    return extension in _HARMLESS_TYPES or (is_text and bool(_HARMLESS_NAMES.match(name)))


def only_subfolder(survey: Survey) -> Location | None:
    """Return the root's only subfolder if the root merely wraps it, or else None.

    The root is a wrapper if all of its own files are harmless, and the subfolder is not a split.
    Discovery then surveys the subfolder too, so many detectors skip a wrapper.
    """
    if not survey.is_one_folder or not files.can_list(survey.root):
        return None
    folders = files.subfolders(survey.root)
    if len(folders) != 1 or split_named(folders[0].name):
        return None
    return folders[0] if all(map(is_harmless, files.names_in(survey.root))) else None


def beside_train(survey: Survey, extensions: Iterable[str] = ("",)) -> list[str]:
    """Return globs for the files in sibling folders of `train/` that name no split.

    An example is `unlabelled/`. The globs match only these `extensions`, or by default all files.
    """
    paths = [each.folder.removeprefix("data/") for each in survey.groups]
    tops = {path.partition("/")[0] for path in paths} - {""}
    if not any(is_usual_split_folder(each) and split_of_folder(each) == "train" for each in tops):
        return []
    aside = tops - {path.partition("/")[0] for path in paths if split_of_path(path)}
    ends = [f"{glob.escape(top)}/*{extension}" for top in aside for extension in extensions]
    return [start + end for end in ends for start in ("", "data/")]


def not_harmless(unread: Sequence[Files], read: Sequence[Files]) -> list[Files]:
    """Return the `unread` files that are not harmless.

    An archive is harmless if its unpacked folder is among the `read` files. It is never harmless if
    other tar files are read, as it could be another shard.
    """
    folders = {posixpath.basename(each.folder[:-1]) for each in read}
    reads_tars = any(_ARCHIVE.fullmatch(each.names[0]) for each in read)

    def matters(name: str) -> bool:
        archive = _ARCHIVE.fullmatch(name)
        if archive and (reads_tars or archive[1] in folders):
            return reads_tars
        return not is_harmless(name)

    found = []
    for group in unread:
        is_media = group.extension in MEDIA_TYPES
        found += [group] if is_media else with_names(group, filter(matters, group.names))
    return found


def count(groups: Iterable[Files]) -> int:
    """Return the total number of files in these groups."""
    return sum(len(each.names) for each in groups)


def _example(groups: Sequence[Files]) -> str:
    largest = max(groups, key=lambda each: len(each.names))
    more = f" and {count(groups) - 1:,} more" if count(groups) > 1 else ""
    return f"{largest.path(largest.names[0])}{more}"


def _of_types(groups: Iterable[Files], is_wanted: Callable[[str], bool]) -> list[Files]:
    return [each for each in groups if is_wanted(each.extension)]


def find_omission(
    read: Sequence[Files], unread: Sequence[Files], sources: Mapping[str, Source], root: Location
) -> str:
    """Describe the unread files that could hold samples, labels or splits, or return "".

    The result is a phrase for a message, such as "the image a.jpg and 40 more". The caller must
    already have removed harmless files and the candidate's companions from `unread`.
    """
    if not unread:
        return ""
    for media in MEDIA:
        if missed := _missed_media(media, read, unread, root):
            return f"the {media.noun} {_example(missed)}"
    holders = FileSet(each for source in sources.values() for each in source.files)
    own_types = {each.extension for each in holders.divide(_firsts(read))[0]} - {"", *MEDIA_TYPES}

    def is_shard(group: Files) -> bool:
        return group.extension in SHARD_TYPES | own_types or bool(
            _ARCHIVE.fullmatch(group.names[0])
        )

    if shards := list(filter(is_shard, unread)):
        return f"the data in {_example(shards)}"
    samples = _of_types(read, MEDIA_TYPES.__contains__)
    return _annotations(samples, unread) or _held_out(samples, unread, sources)


def _firsts(groups: Iterable[Files]) -> list[Files]:
    return [each._replace(names=each.names[:1]) for each in groups]


def not_illustrations(pictures: Sequence[Files], root: Location) -> list[Files]:
    """Return the media files that are not just illustrations of the dataset.

    Illustrations are the files that the README names. So are the files at the top or in folders
    such as `assets/`, if there are only a few of them.
    """
    found = list(pictures)
    if found and files.is_folder(root):
        readmes = files.named(root, lambda name: name[:6].lower() == "readme")
        text = b" ".join(map(list_files.start_of, readmes[:2])).decode(errors="replace")
        shown = set(re.split(r"""[\s"'()<>=/]+""", text))
        found = filter_files(found, lambda group, name: name not in shown)
    at_top = [each for each in found if each.folder.split("/")[0].lower() in _ILLUSTRATION_FOLDERS]
    return (
        [each for each in found if each not in at_top]
        if count(at_top) <= MAX_ILLUSTRATIONS
        else found
    )


def _missed_media(
    media: Media, read: Sequence[Files], unread: Sequence[Files], root: Location
) -> list[Files]:
    """Return the unread files of one media type that count against a candidate.

    Illustrations do not count. Nor do a few stray files at the top or in folders that are served.
    """
    served, missed = (_of_types(each, media.extensions.__contains__) for each in (read, unread))
    if not 0 < count(served) <= count(missed):
        missed = not_illustrations(missed, root)
    if count(missed) <= _MAX_LOOKED_UP:
        # A listing also shows pipes and broken links, which are not missed data.
        missed = filter_files(missed, lambda group, name: files.is_file(group.path(name)))
    in_use = {each.address for each in served} | {folder_address(root)}
    are_strays = all(each.address in in_use for each in missed)
    return [] if are_strays and count(missed) <= _MAX_STRAYS * count(served) else missed


def _annotations(samples: Sequence[Files], unread: Sequence[Files]) -> str:
    """Describe unread files that seem to annotate the samples, or return "".

    Files of one type count if they are named after the samples, and a quarter of the samples could
    have one. The other samples may be background images with nothing to annotate.
    """
    total = count(samples)
    for extension in sorted({each.extension for each in unread} - MEDIA_TYPES) if total else ():
        found = _of_types(unread, extension.__eq__)
        if count(found) < min(2, total) or 4 * count(found) < total:
            continue
        paths = pick_files(sorted(found, key=lambda each: -len(each.names))[:8], 64)
        partners = with_stems(samples, {each.stem for each in paths})
        paired = [each for each in paths if each.stem in partners]
        if len(paired) >= min(2, total) and 2 * len(paired) >= len(paths):
            return f"annotations: {paired[0]} goes with {partners[paired[0].stem][0][1]}"
        if extension in ARRAY_TYPES and count(found) >= total:
            return f"the data in {_example(found)}"
    return ""


def _rows(path: Location) -> list[list[str]]:
    """Return some lines of a table in any notation, each split into cells."""
    with list_files.unless_unreadable():
        lines = list_files.peek_lines(path) or [list_files.first_bytes(path)]
        return [_BETWEEN_CELLS.split(os.fsdecode(line).replace("\\", "/")) for line in lines]
    return []


def _stem(cell: str, is_split_list: bool) -> str:
    """Return the stem of the file that a cell may name, or "".

    A short bare number names a file only in a split's list. Elsewhere it may be an epoch in a log.
    """
    name = posixpath.basename(cell)
    if files.extension(name) in MEDIA_TYPES:
        return name.rpartition(".")[0]
    return "" if name.isdigit() and not is_split_list and len(name) < 5 else name


def samples_listed_in(
    tables: Sequence[Files], samples: Sequence[Files]
) -> Iterator[tuple[Location, str, list[Files]]]:
    """Find the samples that these tables mention, by peeking into each table.

    For each stem that is found, this yields the table, the held-out split that the table assigns it
    to or "", and the sample files with that stem.
    """
    claims: dict[str, tuple[Location, str]] = {}
    roots = {each.root for each in tables}
    for path in pick_files(tables, _MAX_TABLES):
        inner = min((str(path).removeprefix(f"{root}/") for root in roots), key=len)
        of_table, rows = split_of_path(inner, is_shard=True), _rows(path)
        is_json = files.extension(path.name) == ".json"
        lists_ids = bool(of_table) and not _RESULTS.search(path.name)
        for row in [list(itertools.chain(*rows))] if is_json else rows:
            said = [of_table] if of_table else map(split_named, row)
            split = next((each for each in said if each and each != "train"), "")
            for stem in (_stem(cell, lists_ids and (is_json or cell == row[0])) for cell in row):
                if stem and (split or stem not in claims):
                    claims[stem] = path, split
    for stem, found in with_stems(samples, claims).items():
        yield *claims[stem], [group._replace(names=[name]) for group, name in found]


def _held_out(
    samples: Sequence[Files], unread: Sequence[Files], sources: Mapping[str, Source]
) -> str:
    """Describe an unread table that holds out samples which would be trained on, or return ""."""
    # The lines of a JSON file do not show which of its splits a name is in. So such a file counts
    # only if the candidate has a single split.
    types = TABLE_TYPES if len(sources) == 1 else TABLE_TYPES - {".json"}
    tables = _of_types(unread, types.__contains__) if samples and "train" in sources else []
    if claims := [each for each in samples_listed_in(tables, samples) if each[1]]:
        training = FileSet(sources["train"].files)
        for path, split, namesakes in claims:
            if not training.divide(namesakes)[1]:
                return f"{path}, which names {namesakes[0].names[0]} and the split {split}"
    return ""
