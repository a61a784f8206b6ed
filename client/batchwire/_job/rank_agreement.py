"""Make the ranks of a launch read the same listing, and check that their settings agree.

A launch is the set of processes that were started together for one training run. Each rank works
out its own share of the samples, so ranks that differed in data or seed would overlap without any
sign of it. No rank waits for another. Each proposes its values (see
`_transport/launch_registration.py`), and the first proposal becomes the launch's value.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from batchwire._checkpoint.state_dict import Identity
from batchwire._datasets import Dataset
from batchwire._schedule import Schedule
from batchwire._settings.ranks import rank_identity
from batchwire._shared.exceptions import DataError, RequestError
from batchwire._shared.message_text import printable, shorten
from batchwire._shared.wire.block_digests import is_of_blocks
from batchwire._shared.wire.file_stamps import were_partly_rewritten
from batchwire._transport.launch_registration import Registration, propose_in_torch_store
from batchwire._transport.network.connection import Connection

_DATA = {
    "samples": "a number of samples of",
    "content_digest": "the content digest",
    "fingerprint": "the fingerprint",
    "code_digest": "the code digest",
}
_COLUMN = "the column "
_SEPARATE_RUNS = "If these are separate runs, set BATCHWIRE_LAUNCH to another name for each."

_settings_seen: dict[str, list[str]] = {}
"""The distinct settings with which this process has read each dataset, in order of first use."""


@dataclass
class _Check:
    """This rank's settings for one key, and the launch's values that they must match."""

    name: str
    own: dict[str, Any]
    answers: list[str]
    """The launch's values as JSON. A background thread appends any that arrive late."""
    compared: int = 0
    """How many of the answers have been compared."""


class RankAgreement:
    """One job's side of the agreement between ranks. A copy of it starts unregistered."""

    def __init__(self) -> None:
        self._registration: Registration | None = None
        self._checks: list[_Check] = []

    def __reduce__(self) -> Any:
        return RankAgreement, ()

    def settle_listing(
        self,
        connection: Connection,
        given_rank: tuple[int, int] | None,
        dataset: Dataset,
        proposed: str,
        after: str = "",
    ) -> str:
        """Propose a listing of the split, and return the content digest of the launch's listing.

        `after` is the digest of a listing that the ranks are leaving on purpose. It makes them
        agree afresh, instead of returning to the launch's earlier choice.
        """
        key = ["listing", dataset.name, dataset.split, after, is_of_blocks(dataset.content_digest)]
        settled = self._registered(connection, given_rank).propose(connection, key, proposed)[0]
        return [*propose_in_torch_store([*key, str(connection)], settled), settled][0]

    def check_settings(
        self,
        connection: Connection,
        given_rank: tuple[int, int] | None,
        dataset: Dataset,
        identity: Identity,
        schedule: Schedule,
        stamps: Sequence[str],
        is_loop: bool,
    ) -> list[str]:
        """Check that all ranks read this dataset alike, and return the launch's file stamps.

        The size of a step is compared only for a `for` loop, so that one rank may fetch a single
        smaller batch to look at. Different data raises DataError, and different settings raise
        RequestError.
        """
        registration, name = self._registered(connection, given_rank), dataset.name
        checks, settled_stamps = [], list(stamps)
        for scope, settings in _what_must_agree(identity, schedule, is_loop):
            key = [dataset.name, dataset.split, *scope]
            key.append(_settings_index(key, [settings, stamps]))
            own = {"rank": schedule.rank, "settings": settings, "stamps": list(stamps)}
            answers = registration.propose(connection, key, json.dumps(own))
            # Ranks that share replicas all adopt the first rank's copy of the data. Ranks that
            # share no replica can only compare their stamps, through torch.distributed's store.
            own["stamps"] = settled_stamps = json.loads(answers[0])["stamps"]
            checks.append(_Check(name, own, answers))
            checks.append(_Check(name, own, propose_in_torch_store(key, json.dumps(own))))
        self._checks = checks
        self.check_again()
        return settled_stamps

    def check_again(self) -> None:
        """Compare any values that have arrived late, from a replica that was unreachable."""
        for check in self._checks:
            while check.compared < len(check.answers):
                _compare(check.name, check.own, json.loads(check.answers[check.compared]))
                check.compared += 1

    def _registered(
        self, connection: Connection, given_rank: tuple[int, int] | None
    ) -> Registration:
        self._registration = Registration.of(connection, rank_identity() or str(given_rank))
        return self._registration


def _what_must_agree(
    identity: Identity, schedule: Schedule, is_loop: bool
) -> list[tuple[list[Any], Any]]:
    """Return (scope, settings) pairs. Ranks that have the same scope must share the settings."""
    sampling = dict(identity.sampling or {})
    subset = sampling.pop("subset", None)
    settings = {
        "options": identity.options,
        **{name: getattr(identity, name) for name in _DATA},
        "seed": identity.seed,
        "shuffle": identity.shuffle,
        "subset_seed": subset and subset[-1],
        **sampling,
    }
    scope, pairs = [subset and subset[:-1], schedule.world_size], []
    if "weights" in sampling:
        # Ranks that draw with replacement may overlap, so their seeds and weights may differ. But
        # ranks that share a model still need the same draws.
        weights = shorten(json.dumps(settings.pop("weights"), sort_keys=True), 1000)
        draws = {"seed": settings.pop("seed"), "weights": weights}
        pairs += [([*scope, schedule.rank], draws)] if schedule.replication > 1 else []
    for name, digest in identity.column_digests.items():  # Ranks may ask for different fields.
        pairs.append(([*scope, "column", name], {f"{_COLUMN}{name!r}": digest}))
    if is_loop:
        steps = {"batch_size": schedule.batch_size, "steps_per_epoch": schedule.steps_per_epoch}
        pairs.append(([*scope, "steps"], steps | {"batching": identity.batching}))
    return [*pairs, (scope, settings)]


def _settings_index(key: list[Any], settings: Any) -> int:
    """Return the index of these settings among the distinct ones that this process has used.

    Loaders on one split are matched across ranks by this index. So a program may use several seeds
    in turn, and one rank may create an extra loader that repeats earlier settings.
    """
    seen = _settings_seen.setdefault(json.dumps(key), [])
    if (text := json.dumps(settings, sort_keys=True)) not in seen:
        seen.append(text)
    return seen.index(text)


def _compare(name: str, own: dict[str, Any], other: dict[str, Any]) -> None:
    """Raise an error that names the first setting in which another rank differs from this one."""
    ours, theirs = json.loads(json.dumps(own["settings"])), other["settings"]
    for setting in {**ours, **theirs}:
        if ours.get(setting) == theirs.get(setting):
            continue
        data = f"{setting} with the digest" if setting.startswith(_COLUMN) else _DATA.get(setting)
        what = f"{data} " if data else f"{setting}="
        found = printable(
            f"the ranks of this launch disagree on {name!r}: rank {other['rank']} has "
            f"{what}{theirs.get(setting)!r}, and rank {own['rank']} has {what}{ours.get(setting)!r}"
        )
        if data:
            raise DataError(
                f"{found}. Give all ranks the same data and the same checkpoint. If files are "
                "being added, use a Loader only once its process is one of the ranks, and with "
                f"one server for all nodes. {_SEPARATE_RUNS}"
            )
        raise RequestError(
            f"{found}. Their samples would overlap. Give all ranks the same {setting}: each "
            "rank already gets other samples and other random draws. Pass shard=False to a "
            f"Loader that the ranks do not share. {_SEPARATE_RUNS}"
        )
    if any(map(were_partly_rewritten, own["stamps"], other["stamps"])):
        raise DataError(
            f"the ranks of this launch disagree on {name!r}: some of the files that rank "
            f"{own['rank']} reads were written at other times than those of rank {other['rank']}, "
            "so their bytes may differ. Copy those files again with `rsync -a`."
        )
