"""`batchwire-server inspect`: show what would be served and why, without starting a server."""

import argparse
import contextlib
import functools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchwire._shared.fields import Field
from batchwire._shared.message_text import byte_size, print_table, printable, shorten, unknown_name
from batchwire_server.catalog import config
from batchwire_server.catalog.config import DatasetConfig
from batchwire_server.catalog.dataset_opener import resolved
from batchwire_server.catalog.startup_probe import common_fault, refuse_if_faulty
from batchwire_server.commands import shared_arguments
from batchwire_server.errors import BadSample, SetupError, cannot_read
from batchwire_server.runtime import progress_bar
from batchwire_server.runtime.processes.parallel import run_isolated, waiting_on_network
from batchwire_server.service.preview.contact_sheet import DrawOptions, contact_sheet
from batchwire_server.sources import Source
from batchwire_server.sources.blocks.block_source import blocks_of
from batchwire_server.sources.columns.column_scan import scan
from batchwire_server.sources.config_proposals import configuration_table
from batchwire_server.state import State
from batchwire_server.storage import listing_cache, mmap_policy

_CLASSES_SHOWN = 20
_SAMPLES_DRAWN = 32
UNREADABLE = np.iinfo(np.int64).min
"""The label under which `count_labels` counts the samples that cannot be read."""
_ENCODINGS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}

Sources = dict[str, Source]


class _Notes(logging.Handler):
    """Collects the messages that formats log, without repeats, for the report's Notes section."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != progress_bar.__name__:
            self.messages[record.getMessage()] = None


@contextlib.contextmanager
def _noting() -> Iterator[_Notes]:
    """Collect log messages during the block, so that only the report reaches standard output."""
    notes, root = _Notes(), logging.getLogger()
    handlers, root.handlers = root.handlers, [notes]
    try:
        yield notes
    finally:
        root.handlers = handlers


def _section(title: str, rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print(f"\n{printable(title)}")
        print_table(rows, indent="  ")


def _fields(sources: Sources) -> list[list[str]]:
    found: dict[tuple[str, str, str], list[str]] = {}
    for split, source in sources.items():
        for name, field in source.schema.items():
            found.setdefault((name, str(field), field.kind), []).append(split)
    on_request = {name for source in sources.values() for name in source.on_request}
    rows = []
    for described, splits in found.items():
        notes = ["on request"] if described[0] in on_request else []
        notes += [f"in {', '.join(splits)}"] if len(splits) < len(sources) else []
        rows.append([*described, ", ".join(notes)])
    return rows


def _labelled_fields(source: Source) -> dict[str, Sequence[str]]:
    """Return the fields whose labels the report counts, each with its class names."""
    main = next((name for name in ("label", *source.schema) if _is_countable(source, name)), None)
    found = {main: source.classes} if main and (source.classes or main == "label") else {}
    return found | {n: c for n, c in source.other_classes.items() if n in source.schema}


def _is_countable(source: Source, name: str) -> bool:
    """Return whether the field holds labels of the source's main classes."""
    field = source.schema.get(name)
    if not field or field.kind not in ("plain", "per_instance") or name in source.other_classes:
        return False
    if field.dtype.startswith("float"):
        return field.shape == (len(source.classes),) and field.range == (0, 1)
    has_names = field.range == (0, len(source.classes) - 1) or name in ("label", "labels")
    return "int" in field.dtype and len(field.shape) <= 1 and has_names and not field.widens


def _labels_in(values: Any) -> list[int]:
    """Return all labels in the values of some samples.

    Each sample has one label, several labels, or a multi-hot vector of floats.
    """
    array = np.asarray(values)
    return list((array.nonzero()[-1] if array.dtype.kind == "f" else array.ravel()).tolist())


def count_labels(source: Source, name: str) -> Counter[int]:
    """Return how often each label occurs in the field `name`."""
    counts = Counter[int]()
    for run in scan(source, name, _labels_in):
        counts.update([UNREADABLE] if run.cause else run.values)
    return counts


def _blocks(split: str, source: Source) -> list[str]:
    blocks = blocks_of(source)
    assert blocks
    table = blocks.table
    size, window = byte_size(int(table.sizes.mean())), table.default_window
    return [split, f"{len(table):,} of about {size}", f"shuffle_window={window} by default"]


def _print_classes(sources: Sources, limit: int | None, may_count: bool) -> None:
    counted = sources.values() if may_count else ()
    named = {n: c for source in counted for n, c in _labelled_fields(source).items()}
    for name, classes in named.items():
        counts = {s: count_labels(each, name) for s, each in sources.items() if name in each.schema}
        labels = sorted(set(range(len(classes))).union(*counts.values()) - {UNREADABLE})
        ids = next((each.class_ids for each in sources.values() if each.classes == classes), ())
        rows = [["label", "name", *counts]]
        for label in labels[:limit]:
            text = shorten(classes[label], 60) if 0 <= label < len(classes) else ""
            text += f" (id {ids[label]})" if ids else ""
            rows.append([str(label), text, *(f"{each[label]:,}" for each in counts.values())])
        if any(each[UNREADABLE] for each in counts.values()):
            rows.append(["", "unreadable", *(f"{each[UNREADABLE]:,}" for each in counts.values())])
        _section(f"Classes of {name}: {len(labels):,}", rows)
        if len(labels[:limit]) < len(labels):
            print("  ... --all-classes lists the rest")
    if not named and (classes := next((s.classes for s in sources.values() if s.classes), ())):
        rows = [[str(label), name] for label, name in enumerate(classes[:limit])]
        _section(f"Classes: {len(classes):,}", rows)


def _draw(encoding: str, source: Source) -> bytes:
    """Return a contact sheet of samples from all over the split, before any transform."""
    source.set_up()
    samples = []
    last = min(len(source), source.samples_at_hand or len(source)) - 1
    for index in np.unique(np.linspace(0, last, _SAMPLES_DRAWN, dtype=np.int64)):
        with contextlib.suppress(BadSample):
            values = source.read(np.array([index]), source.schema)
            samples.append({"key": source.key(index), **{n: values[n][0] for n in source.schema}})
    if not samples:
        raise SetupError("no sample could be read to draw. `batchwire-server check` says why.")
    batch = {name: [each[name] for each in samples] for name in samples[0]}
    schema = {"key": Field("str"), **source.schema}
    look = DrawOptions(schema, source.classes, source.bgr)
    return contact_sheet(batch, len(samples), len(samples), look, encoding).picture


def _report(dataset: DatasetConfig, state: State, arguments: argparse.Namespace) -> None:
    with _noting() as notes, listing_cache.fresh_cache(), waiting_on_network(dataset.is_remote):
        found = resolved(dataset, state)
        dataset, sources, _, opening = found.opened
        for split, source in sources.items():
            source.is_remote = any(each.is_remote for each in source.files)
            label = f"{dataset.name}/{split}"
            try:
                refuse_if_faulty(label, common_fault(label, source))
            except OSError as error:
                raise cannot_read(label, error) from None
        first = sources.get("train") or next(iter(sources.values()))
        keys = config.keys_of(dataset, {"format": dataset.format.name, **first.found_keys})
        print(printable(f"{dataset.name}: {keys['format']}"))
        reasons = [*found.reasons, first.found_because]
        _section("Why", [[reason] for reason in reasons if reason])
        _section("Splits", [[name, f"{len(each):,} samples"] for name, each in sources.items()])
        _section("Fields", _fields(sources))
        _section(
            "Blocks", [_blocks(name, each) for name, each in sources.items() if opening.by_blocks]
        )
        _print_classes(
            sources, None if arguments.all_classes else _CLASSES_SHOWN, not opening.by_blocks
        )
        unused = found.left_out
        _section("Passed over", [[f"{each.count:,} {each.kind}", each.example] for each in unused])
        _section("Notes", [[message] for message in notes.messages])
    print(f"\nConfiguration\n{configuration_table(dataset.name, keys)}")
    if arguments.sheet:
        draw = functools.partial(_draw, _ENCODINGS[arguments.sheet.suffix.lower()])
        try:
            arguments.sheet.write_bytes(run_isolated(draw, first, "drawing"))
        except OSError as error:
            raise SetupError(f"cannot draw {arguments.sheet}: {error}") from None


def define(parser: argparse.ArgumentParser) -> None:
    """Define the `inspect` subcommand."""

    def run(arguments: argparse.Namespace) -> None:
        if arguments.sheet and arguments.sheet.suffix.lower() not in _ENCODINGS:
            parser.error("--sheet must end in .png or .jpg")
        mmap_policy.forbid()
        state, datasets = (
            shared_arguments.state(arguments),
            shared_arguments.datasets(arguments, [arguments.path]),
        )
        if arguments.dataset and arguments.dataset not in datasets:
            raise SetupError(unknown_name("dataset", arguments.dataset, datasets))
        chosen = [datasets[arguments.dataset]] if arguments.dataset else list(datasets.values())
        if arguments.sheet and len(chosen) > 1:
            parser.error(f"--sheet draws one dataset. Choose with --dataset: {', '.join(datasets)}")
        for number, dataset in enumerate(chosen):
            print(end="\n" if number else "")
            _report(dataset, state, arguments)
        state.clean()

    parser.set_defaults(run=run)
    parser.add_argument("path", metavar="PATH", help="data, its URL, or a .toml file")
    parser.add_argument(
        "--dataset", metavar="NAME", help="inspect only this dataset of a .toml file"
    )
    parser.add_argument(
        "--sheet", type=Path, metavar="FILE.png", help="save a picture of some samples"
    )
    parser.add_argument("--all-classes", action="store_true", help="list every class")
    shared_arguments.add_config(parser)
    shared_arguments.add_state(parser)
    shared_arguments.add_state_use(parser)
