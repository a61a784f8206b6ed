"""The `arrow` format: Arrow files and streams, and folders from Hugging Face's `save_to_disk`.

As in `parquet`, whose code this format reuses, each row is a sample and each column is a field. In
a saved Hugging Face dataset, `dataset_dict.json` lists the splits and `state.json` lists each
split's files in order.
"""

from typing import Any, TypeVar

import msgspec

from batchwire_server.errors import SetupError
from batchwire_server.formats.shards.parquet import ParquetFormat
from batchwire_server.formats.shards.row_blocks import ArrowBlocks
from batchwire_server.formats.shards.row_settings import RowSettings
from batchwire_server.sources.base import Splits
from batchwire_server.storage import files
from batchwire_server.storage.containers.row_readers import ArrowReader
from batchwire_server.storage.locations import Location
from batchwire_server.storage.tables import list_files

Shape = TypeVar("Shape")


class _Shard(msgspec.Struct):
    filename: str


class _Saved(msgspec.Struct):
    shards: list[_Shard] = msgspec.field(name="_data_files")
    indices: Any = msgspec.field(name="_indices_data_files", default=None)


class _SavedSplits(msgspec.Struct):
    splits: list[str]


def _read(folder: Location, name: str, shape: type[Shape]) -> Shape | None:
    """Parse the JSON file `name` in a folder, or return None if there is no such file."""
    if not files.is_folder(folder) or name not in files.names_in(folder):
        return None
    try:
        return msgspec.json.decode(list_files.read_text(folder / name), type=shape)
    except msgspec.DecodeError as error:
        raise SetupError(f"{folder / name}: not as `save_to_disk` writes it: {error}") from None


class ArrowFormat(ParquetFormat):
    """The format of Arrow IPC and Feather files."""

    name = "arrow"
    endings = (".arrow", ".arrows", ".feather", ".ipc")
    reader = ArrowReader

    def block_reader(self, settings: RowSettings) -> ArrowBlocks:
        return ArrowBlocks(settings)

    def is_shard(self, name: str) -> bool:
        """Skip `cache-` files, in which Hugging Face keeps the results of `map` and `filter`."""
        return super().is_shard(name) and not name.startswith("cache-")

    def shards(self, folder: Location) -> list[Location]:
        found = super().shards(folder)
        if not found or not (saved := _read(folder, "state.json", _Saved)):
            return found
        if saved.indices:
            raise SetupError(
                f"{folder} is a selection of its files' rows. Load it with `datasets`, "
                "and save it again."
            )
        listed = [folder / shard.filename for shard in saved.shards]
        if absent := set(listed) - set(found):
            raise SetupError(
                f"{folder / 'state.json'} lists {min(absent).name}, which is not there"
            )
        return listed

    def find(self, path: Location, is_corpus: bool = False) -> Splits:
        if saved := _read(path, "dataset_dict.json", _SavedSplits):
            return {name: [path / name] for name in saved.splits}
        if files.is_folder(path) and "state.json" in files.names_in(path) and self.shards(path):
            return {"train": [path]}
        return super().find(path, is_corpus)
