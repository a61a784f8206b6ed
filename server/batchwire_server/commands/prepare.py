"""`batchwire-server prepare`: do a dataset's one-time work, so that a server starts at once.

The results go into the state folder, file by file. So the command goes on where it was interrupted,
and many machines that share the folder can each take a part.
"""

import argparse
import contextlib
import functools
import re
from collections.abc import Sequence

from batchwire._shared.message_text import printable
from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.dataset_opener import Replay, blamed_on, open_dataset, resolved
from batchwire_server.catalog.opening import Opening
from batchwire_server.catalog.whole_columns import WholeColumns
from batchwire_server.commands import shared_arguments
from batchwire_server.engine.memory.shared_objects import SharedObjects
from batchwire_server.errors import Refused, SetupError
from batchwire_server.runtime import work_parts
from batchwire_server.runtime.processes.parallel import parallel_map, waiting_on_network
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_filter import prepare_columns
from batchwire_server.sources.blocks.block_format import BlockFormat, check_room_for_index
from batchwire_server.sources.blocks.block_source import BlockSource, blocks_of
from batchwire_server.state import State
from batchwire_server.storage import listing_cache, mmap_policy


def _part(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N - 1, got {text!r}")
    return int(match[1]), int(match[2])


def _scan_blocks(label: str, source: BlockSource, names: Sequence[str]) -> None:
    scan = functools.partial(prepare_columns, source.without_fillers(), names)
    with waiting_on_network(False):  # A scan needs the CPUs.
        list(parallel_map(scan, range(len(source.table)), f"scanning {label}", "blocks"))


def _prepare_part(config: DatasetConfig, state: State, columns: Sequence[str], index: bool) -> None:
    """Do this part's share of the work that can be divided by file."""
    with contextlib.suppress(work_parts.PartDone), listing_cache.fresh_cache(), blamed_on(config):
        config, sources, _, _ = resolved(config, state, opening=Opening(by_blocks=True)).opened
        for name, source in sources.items():
            if not (blocks := blocks_of(source)):
                continue
            if columns:
                _scan_blocks(f"{config.name}/{name}", blocks, columns)
            if index and (own := work_parts.own(blocks.table.files)):
                assert isinstance(config.format, BlockFormat)
                config.format.open_shards([file.path for file in own], config.settings, state)


def _prepare_whole(
    config: DatasetConfig, state: State, columns: Sequence[str], index: bool
) -> None:
    """Open the dataset as a server would, and then in its other way if that is asked for."""
    openings = [first := open_dataset(config, state)]
    by_blocks = first.opening.by_blocks
    if isinstance(first.config.format, BlockFormat) and (index if by_blocks else columns):
        for name, source in first.sources.items():
            if blocks := blocks_of(source):
                check_room_for_index(f"{config.name}/{name}", blocks)
        replay = Replay("", first.answers, {}, True, Opening(not by_blocks))
        openings.append(open_dataset(first.config, state, first.steps, replay))
    for opened in openings if columns else ():
        for name, source in opened.sources.items():
            with blamed_on(config):
                whole = WholeColumns(opened.identities[name], SharedObjects(), opened.state)
                _scan(f"{config.name}/{name}", source, whole, columns)
    state.clean()


def _scan(label: str, source: Source, whole: WholeColumns, names: Sequence[str]) -> None:
    if isinstance(source, BlockSource):
        _scan_blocks(label, source, names)
        return
    for name in names:
        whole.of(source).scalars(name)


def _run(arguments: argparse.Namespace) -> None:
    mmap_policy.forbid()
    state, (number, parts) = shared_arguments.state(arguments), arguments.part
    prepare = _prepare_part if parts > 1 else _prepare_whole
    for name, config in shared_arguments.datasets(arguments, arguments.paths).items():
        try:
            with work_parts.doing(number, parts):
                prepare(config, state, arguments.column, arguments.index)
        except Refused as error:
            raise SetupError(f"{name}: --column: {error}") from None
        if state.has_failed_to_store:
            raise SetupError(f"{name}: not all results could be kept in {state.folder}")
        print(printable(f"{name}: {f'part {number}/{parts} is ' if parts > 1 else ''}prepared"))


def define(parser: argparse.ArgumentParser) -> None:
    """Define the `prepare` subcommand."""
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="data, its URL, or a .toml file")
    add(
        "--part",
        type=_part,
        default=(0, 1),
        metavar="I/N",
        help="do only part I of N, counted from 0; the parts must share the state folder",
    )
    add(
        "--column",
        action="append",
        default=[],
        metavar="NAME",
        help="also scan this column for `where`, such as json.score; may be repeated",
    )
    add(
        "--index",
        action="store_true",
        help="also index and unpack all samples of a large dataset, for shuffle=True",
    )
    shared_arguments.add_config(parser)
    shared_arguments.add_state(parser)
    shared_arguments.add_state_use(parser)
