"""How a transform's description becomes a function on samples."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchwire._core.draws import Draws
from batchwire._core.fields import KINDS, Field, Geometry, Schema, Traits
from batchwire.transforms import Custom, Transform
from batchwire_server.core.arrays import Samples
from batchwire_server.decoders.jpeg_window import Box
from batchwire_server.errors import BadSample
from batchwire_server.sources.base import Source
from batchwire_server.sources.kinds import Undeclared
from batchwire_server.transforms.refusals import Cause, how_to_declare


class WrongSize(BadSample, ValueError):
    """From a check that refuses the job if sizes are known early, and else the sample."""


@dataclass(frozen=True)
class Stage:
    """What is known about the samples at one point of a pipeline."""

    source: Source
    schema: Schema
    mean_image: NDArray[np.float32] | None = None
    moved: bool = False
    """An earlier step has changed the pixels."""
    nested: bool = False
    has_views: bool = False
    one_at_a_time: bool = False
    refused: Mapping[str, Cause] = field(default_factory=dict)
    """Fields that no longer fit the image, such as boxes that a step could not move with it."""
    wanted: Sequence[str] = ()
    """The fields that the job names, if it names any."""
    outline: Any = None
    """For a Custom step that comes next: what its function gives."""
    flow_is_scaled: bool = False
    on_request: tuple[str, ...] = ()
    """Fields that were used up in making others, and are sent only when named."""
    longest_first: int = 0
    """If not 0, a batch's rows are sorted by their samples' lengths in units of this many."""
    short_side: int | None = None
    """Known after a resize that keeps the aspect, when neither height nor width is."""

    def with_fields(self, fields: Schema) -> "Stage":
        return replace(self, schema={**self.schema, **fields})

    def refusing(self, cause: Cause, applies: Callable[[Field], bool]) -> "Stage":
        """The stage after a step that some fields cannot follow."""
        names = [name for name, each in self.schema.items() if applies(each)]
        refused = {**dict.fromkeys(names, cause), **self.refused}
        if cause in (Cause.SPLIT, Cause.MIXED):  # fewer declarations help against these
            refused |= {name: cause for name in names if refused[name] is not Cause.ABSENT}
        return replace(self, refused=refused)

    def of_kind(self, *kinds: str) -> Schema:
        """The fields that a transform applies to. Raises ValueError if there are none."""
        found = {name: each for name, each in self.schema.items() if each.kind in kinds}
        if not found:
            raise ValueError(
                f"it applies to fields of kind {' or '.join(kinds)}, and there are none among "
                f"{', '.join(self.schema)}{self._advice(kinds)}"
            )
        return found

    def having(self, trait: Callable[[Traits], bool]) -> Schema:
        return self.of_kind(*(kind for kind, traits in KINDS.items() if trait(traits)))

    def pictures(self) -> Schema:
        return self.having(lambda traits: traits.is_picture)

    def _advice(self, kinds: Collection[str]) -> str:
        for name, each in self.schema.items():
            if isinstance(each, Undeclared) and (fitting := [k for k in each.offers if k in kinds]):
                advice = how_to_declare(self.source, self.schema, {name: fitting})
                return f". Nothing says what {name!r} is. {advice}"
        return ". `kinds` says what a field is; see docs/fields.md." if self.source.evidence else ""


def channels_last(fields: Schema) -> Schema:
    for name, each in fields.items():
        if each.channels_first:
            raise ValueError(
                f"it needs the channels last, but {name!r} is {each}. Put it before ChannelsFirst, "
                "or have the data give (H, W, C)."
            )
    return fields


def lies_on_image(field: Field) -> bool:
    """Whether it is no picture itself, but has to follow one, or may have to."""
    return field.traits.geometry not in (Geometry.STAYS, Geometry.BLENDED)


def is_undeclared_picture(field: Field) -> bool:
    return isinstance(field, Undeclared) and field.is_picture


@dataclass(frozen=True)
class Step:
    apply: Callable[[Samples, Draws], Samples]
    """Gives the fields that it changes, of those present. It never writes into its input."""
    after: Stage
    changes: Collection[str]
    """It is skipped if nobody wants any of these."""
    needs: Mapping[str, Collection[str]] = field(default_factory=dict)
    """What a changed field is made from, where that is not just its old self."""
    notes: Sequence[str] = ()
    """For the trainer to be told when its stream opens."""
    collate: Callable[[list[dict[str, Any]], Draws], list[Samples]] | None = None
    """Takes the whole batch's samples, after all other steps."""
    window: Callable[[Draws, int, int], Box] | None = None
    """The only part that it looks at of one sample, given its height and width."""


Spec = TypeVar("Spec", bound=Transform)
_PLANNERS: dict[type[Transform], Callable[[Any, Stage], Step]] = {}


def implements(
    *kinds: type[Transform],
) -> Callable[[Callable[[Spec, Stage], Step]], Callable[[Spec, Stage], Step]]:
    """Register a function that checks a description against a stage, and gives its step."""

    def register(planner: Callable[[Spec, Stage], Step]) -> Callable[[Spec, Stage], Step]:
        _PLANNERS.update(dict.fromkeys(kinds, planner))
        return planner

    return register


def plan_step(spec: Transform, before: Stage) -> Step:
    """Raises ValueError if the transform cannot work at this stage."""
    if type(spec) not in _PLANNERS:
        raise ValueError(f"{spec.name} runs in the client, so it must be among the last steps")
    step = _PLANNERS[type(spec)](spec, before)
    changed = (before.schema[name] for name in step.changes if name in before.schema)
    if isinstance(spec, Custom) or not any(each.traits.intensities for each in changed):
        return step
    return replace(step, after=step.after.refusing(Cause.CHANGED, is_undeclared_picture))
