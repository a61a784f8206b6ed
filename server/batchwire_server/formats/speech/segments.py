"""Turning the starts and stops of a manifest into samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchwire_server.core.arrays import Indices
from batchwire_server.errors import SetupError
from batchwire_server.formats.speech.entries import Manifest, Mark, Segment
from batchwire_server.formats.speech.settings import Unit
from batchwire_server.sources.proposals import NeedsKeys

_ROUNDING_SECONDS = 0.011  # manifests give durations to two decimals
_SLACK_SECONDS = 0.25  # other tools measure an MP3 file a few frames longer or shorter
_UNITS: tuple[Unit, ...] = ("samples", "seconds", "milliseconds")


class _Entry(NamedTuple):
    row: int
    segment: Segment
    length: int
    rate: int
    """Both of the whole recording."""

    def seconds(self, mark: Mark | None, unit: Unit) -> float:
        per_second = {"samples": self.rate, "seconds": 1, "milliseconds": 1000}
        return mark.value / per_second[mark.unit or unit] if mark else 0

    @property
    def open_values(self) -> list[float]:
        """Those whose meaning depends on the unit."""
        return [mark.value for mark in self.segment[:2] if mark and mark.value and not mark.unit]

    def bears_out(self, unit: Unit) -> bool:
        """Whether it then lasts for its `duration`, or stops where the recording does."""
        start, stop = (self.seconds(mark, unit) for mark in self.segment[:2])
        if abs(stop - self.length / self.rate) <= _ROUNDING_SECONDS:
            return True
        duration = self.segment.duration
        return duration is not None and abs(stop - start - duration) <= _ROUNDING_SECONDS


def _unit(manifest: Manifest, entries: Sequence[_Entry]) -> Unit:
    if not (entries := [entry for entry in entries if entry.open_values]):
        return "seconds"
    for unit in _UNITS:
        if 2 * sum(entry.bears_out(unit) for entry in entries) > len(entries):
            return unit
    # In any other unit, these would all lie within the first thousandth of their recordings.
    as_seconds = [max(e.open_values) <= e.length / e.rate + _SLACK_SECONDS for e in entries]
    if 2 * sum(as_seconds) > len(entries):
        return "seconds"
    # And these would be past the end as milliseconds.
    if 2 * sum(max(e.open_values) > 1000 * e.length / e.rate + 250 for e in entries) > len(entries):
        return "samples"
    raise NeedsKeys(
        f"{manifest.place(entries[0].row)}: nothing says what its start and stop count. If that is "
        'milliseconds, set segment_unit = "milliseconds". If it is samples, as in SpeechBrain',
        {"segment_unit": "samples"},
    )


def _span(manifest: Manifest, entry: _Entry, unit: Unit) -> tuple[int, int]:
    segment, rate, end = entry.segment, entry.rate, entry.length / entry.rate
    start, stop = entry.seconds(segment.start, unit), end
    if segment.stop:
        stop = entry.seconds(segment.stop, unit)
    elif segment.duration and (segment.start or segment.duration < end - _SLACK_SECONDS):
        stop = start + segment.duration
    if not start and abs(stop - end) <= _ROUNDING_SECONDS:
        return 0, entry.length
    first = round(start * rate)
    length = min(round((stop - start) * rate), entry.length - first)
    if length <= 0 or stop > end + _SLACK_SECONDS:
        raise SetupError(
            f"{manifest.place(entry.row)}: {start:g} s to {stop:g} s is no part of "
            f"{manifest.recordings[entry.row]}, which lasts {end:g} s"
        )
    return first, length


def spans(
    manifest: Manifest, lengths: Indices, rates: Indices, unit: Unit | None
) -> tuple[Indices, Indices]:
    """Each entry's first sample and length, given the length and rate of its recording."""
    entries = [
        _Entry(row, segment, int(lengths[row]), int(rates[row]))
        for row, segment in enumerate(manifest.segments)
        if segment and rates[row]
    ]
    unit = unit or _unit(manifest, entries)
    starts, own_lengths = np.zeros_like(lengths), lengths.copy()
    for entry in entries:
        starts[entry.row], own_lengths[entry.row] = _span(manifest, entry, unit)
    return starts, own_lengths
