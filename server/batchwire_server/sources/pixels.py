"""Refusing, once for each split, images that 8-bit RGB would crush or cut."""

from collections.abc import Iterable, Iterator

from batchwire_server.core.parallel import in_threads
from batchwire_server.decoders.images import ImageSettings, decode_rgb
from batchwire_server.decoders.rgb8 import has_16_bits, what_is_cut
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.sources.proposals import NeedsKeys
from batchwire_server.state import State
from batchwire_server.storage.bucket_errors import Outage
from batchwire_server.storage.file_table import FileTable

_PROBES = 32
_CRUSHED_BELOW = 4096


def check_pixels(probed: Iterable[tuple[str, bytes]], settings: ImageSettings) -> None:
    """`probed` is the name and content of some of a split's images. Damaged ones are ignored."""
    if settings.pixels == "rgb8":
        return
    cut, dark, range_is_used = "", "", False
    for name, data in probed:
        if lost := what_is_cut(data):
            if _brightest(data) is None:
                raise SetupError(
                    f"{name} has {lost}, which no value of `pixels` can decode. Save the images "
                    'as .npy arrays, or read them with format = "python".'
                )
            cut = cut or f"{name} has {lost}, and 8-bit RGB would not keep them all"
        elif not range_is_used and has_16_bits(data):
            brightest = _brightest(data)
            if brightest is not None and brightest >= _CRUSHED_BELOW >> 8:
                range_is_used = True
            elif brightest is not None:
                dark = dark or name
    if cut:
        raise NeedsKeys(f"{cut}. If that is meant", {"pixels": "rgb8"})
    if dark and not range_is_used:
        raise NeedsKeys(
            f"{dark} and all other 16-bit images that were probed stay below {_CRUSHED_BELOW:,}, "
            "so 8-bit RGB would crush them into the values 0 to 15. If that is meant",
            {"pixels": "rgb8"},
        )


def _brightest(data: bytes) -> int | None:
    try:
        return int(decode_rgb(data).max())
    except BadSample:
        return None


def probe_files(table: FileTable) -> Iterator[tuple[str, bytes]]:
    """Some files from all over the table. One that cannot be read is left to its own batch."""

    def read(index: int) -> bytes | None:
        try:
            return table.whole(index).read()
        except Outage:
            raise
        except (BadSample, OSError):
            return None

    indices = sorted({number * len(table) // _PROBES for number in range(_PROBES)})
    found = in_threads(read, indices, 8) if table.is_remote else map(read, indices)
    for index, data in zip(indices, found, strict=True):
        if data is not None:
            yield table.path(index), data


def check_image_files(table: FileTable, settings: ImageSettings, state: State) -> None:
    """`check_pixels`, unless these very files have passed before."""
    if len(table) and settings.pixels is None:
        subject = [table.path(0), table.path(len(table) - 1), len(table)]
        state.remember_value(
            "pixels", subject, table.stamp, lambda: check_pixels(probe_files(table), settings)
        )
