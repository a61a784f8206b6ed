"""A loader's state as plain JSON values, and the checks made on loading it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields
from typing import Any

from batchwire._core import checks as check
from batchwire._core.errors import ResumeError
from batchwire._datasets import Version
from batchwire._schedule import Cursor
from batchwire.transforms._base import Transform, build

FORMAT_VERSION = 2
_READABLE_VERSIONS = (1, 2)  # version 1 has no digests and no kinds
_NAMES = {
    "fingerprint": "the data's fingerprint",
    "content_digest": "the data's content digest",
    "code_digest": "the digest of the server's code and its arguments",
}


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
    content_digest: str = ""
    code_digest: str = ""
    kinds: dict[str, str] | None = None

    @property
    def version(self) -> Version:
        return Version(self.fingerprint, self.content_digest, self.code_digest)

    def differences(self, now: Identity) -> list[str]:
        found = []
        for field in fields(self):
            saved, current = getattr(self, field.name), getattr(now, field.name)
            if field.name == "kinds":  # declaring one more changes no batch that could be made
                saved = saved or {}
                current = {name: kind for name, kind in (current or {}).items() if name in saved}
            is_unknown = field.name.endswith("_digest") and not (saved and current)
            if saved != current and not is_unknown:
                found.append(
                    f"{_NAMES.get(field.name, field.name)} was {saved!r} and is now {current!r}"
                )
        return found

    def advice(self, now: Identity) -> str:
        advice = (
            "Restore what the state was saved with, or pass strict=False to go on with the change."
        )
        if self.version.differences(now.version) == ["code digest"]:
            advice += (
                " If the server's code and arguments still give the same samples, put "
                f'code_revision = "{self.code_digest}" into the dataset\'s configuration.'
            )
        return advice


def save(identity: Identity, cursor: Cursor) -> dict[str, Any]:
    steps = [{"name": step.name, "arguments": step.arguments()} for step in identity.transforms]
    state = {"version": FORMAT_VERSION, **asdict(cursor), **vars(identity), "transforms": steps}
    return dict(json.loads(json.dumps(state)))


def load(state: Mapping[str, Any]) -> tuple[Identity, Cursor]:
    try:
        if state["version"] not in _READABLE_VERSIONS:
            raise ResumeError(
                f"the state has format version {state['version']!r}, but this batchwire reads "
                f"up to version {FORMAT_VERSION}. Upgrade batchwire."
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
        check.names("the digests", [values.get(name, "") for name in Version._fields])
        check.names_by_name("kinds", values.get("kinds") or {})
        steps = tuple(build(step["name"], step["arguments"]) for step in state["transforms"])
        return Identity(**{**values, "transforms": steps}), cursor
    except KeyError as error:
        raise ResumeError(f"this is not a Loader's state_dict(): it has no key {error}") from None
    except (TypeError, ValueError) as error:
        raise ResumeError(f"this is not a Loader's state_dict(): {error}") from None
