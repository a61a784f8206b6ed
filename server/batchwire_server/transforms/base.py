"""How a transform's description becomes a function on samples."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchwire._core.draws import Draws
from batchwire._core.fields import PICTURE_KINDS, Schema
from batchwire.transforms import Transform
from batchwire_server.core.arrays import Samples
from batchwire_server.decoders.jpeg_window import Box
from batchwire_server.sources.base import Source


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
    misplaced: tuple[str, ...] = ()
    """Fields such as boxes that a step could not move along with the image."""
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

    def of_kind(self, kinds: Collection[str] = PICTURE_KINDS) -> Schema:
        """The fields that a transform applies to. Raises ValueError if there are none."""
        found = {name: each for name, each in self.schema.items() if each.kind in kinds}
        if not found:
            raise ValueError(
                f"it applies to fields of kind {' or '.join(kinds)}, and there are none among "
                f"{', '.join(self.schema)}"
            )
        return found

    def channels_last(self, kinds: Collection[str] = PICTURE_KINDS) -> Schema:
        found = self.of_kind(kinds)
        if any(each.channels_first for each in found.values()):
            raise ValueError("it needs the channels last. Put it before ChannelsFirst.")
        return found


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
    return _PLANNERS[type(spec)](spec, before)
