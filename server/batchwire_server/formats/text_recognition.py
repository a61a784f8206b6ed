"""Whether plain text accounts for a file or a folder. Many other layouts hold .txt files too."""

import re
from collections import Counter
from collections.abc import Iterable

from batchwire._core.text import shorten
from batchwire_server.decoders.opening import IMAGE_EXTENSIONS
from batchwire_server.formats.signatures import check_is_bare, start_of
from batchwire_server.storage import files
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.locations import Location

_MEDIA = IMAGE_EXTENSIONS | {
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".sph", ".aiff"),
    *(".mp4", ".avi", ".mkv", ".mov", ".webm", ".heic", ".dcm", ".nii", ".exr"),
}
_CODE_AND_PROSE = (".py", ".ipynb", ".sh", ".md", ".rst", ".pdf", ".toml", ".yaml", ".yml")
# Files about the data, or a tokenizer's.
_ASIDE = re.compile(
    r".*readme.*|(licen[cs]e|copying|notice|notes?|changelog|citation|requirements|vocab|merges"
    r"|tokenizer)(\.\w+)?",
    re.IGNORECASE,
)
_CONTROL_BYTES = re.compile(rb"[\x01-\x06\x0e-\x19\x1c-\x1f]")
_NUMBER = re.compile(r"[-+.]?\d[\d._eE+-]{0,30}")
_CELL_BREAKS = re.compile(r"[\s,;|\"']+")
_FILES_LOOKED_INTO = 8


def is_aside(name: str) -> bool:
    return bool(_ASIDE.fullmatch(name))


def text_files(path: Location) -> list[Location]:
    """A folder's .txt files, less its README and the like unless there is nothing else."""
    found = files.contents(path, ".txt")
    return [each for each in found if not is_aside(each.name)] or found


def doubt_about(path: Location, texts: list[Location]) -> str | None:
    """Why the path is probably something other than the text of these files."""
    if files.is_folder(path) and (doubt := _other_data(path, texts)):
        return doubt
    stems = _media_stems(texts[0].parent)
    for text in texts[:: max(1, len(texts) // _FILES_LOOKED_INTO)]:
        file = files.stored(text)
        start = start_of(file)
        check_is_bare(file, start, "text")
        if doubt := _other_content(start, file.size, stems):
            return f"{text} {doubt}"
    return None


def _media_stems(folder: Location) -> set[str]:
    try:
        if not files.can_list(folder):
            return set()
        return {each.stem for each in files.contents(folder, *_MEDIA)}
    except PermissionError:  # a file can be readable in a folder that cannot be listed
        return set()


def _size(root: Location, folder: str, names: Iterable[str]) -> int:
    listing = files.list_files(root, folder, names, passed_over=Counter())
    return int(FileTable([listing]).sizes.sum())


def _other_data(root: Location, texts: list[Location]) -> str | None:
    served = {each.name for each in texts if not is_aside(each.name)}
    room = _size(root, "", served)
    for folder, names in files.walk(root):
        for name in sorted(names):
            ending = files.extension(name)
            if folder + name in served or ending in _CODE_AND_PROSE or is_aside(name):
                continue
            beside = f"{root} holds {folder}{name} beside {texts[0].name}"
            if ending in _MEDIA or ending == ".txt" or not served:
                return f"{beside}, and text would leave that out"
            room -= _size(root, folder, [name])
            if room < 0:
                return f"{beside}, and more other data than text"
    return None


def _other_content(start: bytes, size: int, media_stems: set[str]) -> str | None:
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "is UTF-16, and would have to be saved as UTF-8 to be read as characters"
    if b"\0" in start or 20 * len(_CONTROL_BYTES.findall(start)) > len(start):
        return "holds binary data"
    # Only ASCII decides, so any encoding will do. The last line may be cut.
    lines = start.removeprefix(b"\xef\xbb\xbf").splitlines()[: None if len(start) == size else -1]
    cells = (_CELL_BREAKS.split(line.decode("latin-1")) for line in lines)
    rows = [row for row in ([cell for cell in each if cell] for each in cells) if row]
    if not rows:
        return None
    rows = rows[1:] or rows  # the first may be a heading
    naming = [row for row in rows if row[0] in media_stems or any(map(_is_media, row))]
    if 2 * len(naming) > len(rows):
        return f"lists images or recordings, as in {shorten(' '.join(naming[0]), 80)!r}"
    if all(_NUMBER.fullmatch(cell) for row in rows for cell in row):
        return "holds only rows of numbers, as YOLO labels and lists of ids do"
    return None


def _is_media(cell: str) -> bool:
    return files.extension(cell) in _MEDIA
