"""Refuses a split when it is opened, if most of its samples cannot be read.

A few samples from all over the split are read. If one of them is bad, more are read, and the split
is refused if over half of those are bad.
"""

import functools

import numpy as np

from batchwire._shared.draws import hash_of
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.runtime.processes.parallel import in_threads, run_where_safe
from batchwire_server.sources import Source

_FIRST_PROBES, _MAX_PROBES, _MIN_BAD = 6, 32, 8


def _spread(samples: int, count: int) -> list[int]:
    """Return one index from each of `count` equal ranges of the samples.

    The offsets are pseudo-random, so that they do not line up with a regular pattern in the data.
    """
    count = min(count, samples)
    edges = [number * samples // count for number in range(count + 1)]
    offsets = hash_of(samples, np.arange(count)).tolist()
    return [a + at % (b - a) for a, b, at in zip(edges, edges[1:], offsets, strict=False)]


def _fault(source: Source, index: int) -> str:
    """Return why the sample cannot be read, or "" if it can."""
    fields = [name for name in source.for_fields(()).schema if name not in source.unservable]
    try:
        source.read(np.array([index]), fields)
    except BadSample as error:
        return f"{source.key(index)}: {error}"
    return ""


def _common_fault(source: Source) -> str:
    def faults(count: int) -> list[str]:
        spread = in_threads if source.is_remote else map
        return list(spread(functools.partial(_fault, source), _spread(len(source), count)))

    source.set_up()
    if not any(faults(_FIRST_PROBES)):
        return ""
    found = faults(_MAX_PROBES)
    bad = list(filter(None, found))
    if len(bad) < _MIN_BAD or 2 * len(bad) <= len(found):
        return ""
    return f"{len(bad)} of {len(found)} samples from all over it cannot be read, such as {bad[0]}"


def common_fault(label: str, source: Source) -> str:
    """Return a description of the fault if most samples cannot be read, or else "".

    A few bad samples do not count, even in a tiny split. Two kinds of source are not probed: those
    that need no decoding, whose content was checked during indexing, and those that run user code,
    which has already had a trial.
    """
    is_decoded = source.cacheable or source.main_picture
    # Blocks have been probed already, and samples from all over would each cost a whole one.
    if not is_decoded or source.runs_user_code or source.samples_at_hand or len(source) < _MIN_BAD:
        return ""
    return run_where_safe(_common_fault, source, f"trying samples of {label}")


def refuse_if_faulty(label: str, fault: str) -> None:
    """Raise SetupError if `fault`, a result of `common_fault`, is not empty."""
    if fault:
        advice = "`batchwire-server check` lists them all."
        raise SetupError(f"{label}: {fault.rstrip('.')}. {advice}")
