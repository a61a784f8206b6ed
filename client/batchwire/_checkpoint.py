"""A loader's state as plain JSON values, and the checks made on loading it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any

from batchwire._core import checks as check
from batchwire._core.errors import ResumeError
from batchwire._schedule import Cursor
from batchwire.transforms._base import Transform, build

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Identity:
    """Everything that decides which batch a range of positions gives."""

    samples: int
    fingerprint: str
    options: dict[str, Any]
    shuffle: bool
    seed: int
    transforms: tuple[Transform, ...]
    buckets: dict[str, Any] | None = None
    sampling: dict[str, Any] | None = None
    draft: bool = False

    def differences(self, now: Identity) -> list[str]:
        found = []
        for field in fields(self):
            saved, current = getattr(self, field.name), getattr(now, field.name)
            if saved != current:
                name = "the data's fingerprint" if field.name == "fingerprint" else field.name
                found.append(f"{name} was {saved!r} and is now {current!r}")
        return found


def save(identity: Identity, cursor: Cursor) -> dict[str, Any]:
    steps = [{"name": step.name, "arguments": step.arguments()} for step in identity.transforms]
    state = {"version": FORMAT_VERSION, **asdict(cursor), **vars(identity), "transforms": steps}
    return dict(json.loads(json.dumps(state)))


def load(state: Mapping[str, Any]) -> tuple[Identity, Cursor]:
    try:
        if state["version"] != FORMAT_VERSION:
            raise ResumeError(
                f"the state has format version {state['version']!r}, but this batchwire reads "
                f"version {FORMAT_VERSION}. Upgrade batchwire."
            )
        length = check.integer("length", state["length"], 1)
        cursor = Cursor(
            check.integer("epoch", state["epoch"], 0),
            check.integer("start", state["start"], 0),
            length,
            check.integer("consumed", state["consumed"], 0, length),
        )
        values = {
            field.name: state[field.name]
            for field in fields(Identity)
            if field.name in state or field.default is MISSING
        }
        steps = tuple(build(step["name"], step["arguments"]) for step in state["transforms"])
        return Identity(**{**values, "transforms": steps}), cursor
    except KeyError as error:
        raise ResumeError(f"this is not a Loader's state_dict(): it has no key {error}") from None
    except (TypeError, ValueError) as error:
        raise ResumeError(f"this is not a Loader's state_dict(): {error}") from None
