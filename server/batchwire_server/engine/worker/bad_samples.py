"""Replacement of a bad sample by a substitute, for jobs that ask for that.

The substitutes depend only on the seed and the position, so every worker picks the same one.
"""

import functools
from collections.abc import Callable

from batchwire_server.engine.worker.member_samples import MemberSamples
from batchwire_server.errors import BadSample
from batchwire_server.pipeline.apply_steps import trial_sample
from batchwire_server.pipeline.planner import Plan
from batchwire_server.runtime.user_code.registry import UserError
from batchwire_server.sources import Source

_SAMPLES_PROBED = 64


def replace_sample(
    plan: Plan, samples: MemberSamples, row: int, make: Callable[[slice], None]
) -> bool:
    """Try the row's substitutes in order, until `make` computes one without raising BadSample.

    Returns False if most of the dataset is bad, or if all the substitutes are.
    """
    position = int(samples.positions[row])
    probed = samples.sampling.spread_around(position, _SAMPLES_PROBED)
    if _is_mostly_bad(plan.source, tuple(probed), plan.read):
        return False
    for index in samples.sampling.substitutes(position):
        samples.indices[row] = index
        try:
            make(slice(row, row + 1))
        except BadSample:
            continue
        return True
    return False


@functools.lru_cache(64)
def _is_mostly_bad(source: Source, indices: tuple[int, ...], fields: frozenset[str]) -> bool:
    """Return True if most of these samples are bad. Fixed indices make all workers agree."""
    bad = 0
    for index in indices:
        try:
            trial_sample(source, index, fields, steps=())
        except BadSample:
            bad += 1
        except UserError:
            continue  # The error is reported when a trainer reaches this sample.
    return 2 * bad > len(indices)
