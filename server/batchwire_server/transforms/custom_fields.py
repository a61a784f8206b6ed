"""What the fields are that the operator's function gives."""

from collections.abc import Mapping
from dataclasses import replace

from batchwire._core.fields import Collation, Field, Schema
from batchwire._core.text import unknown_name
from batchwire_server.sources.evidence import Evidence, Seen
from batchwire_server.sources.inference import decide, is_labels_name
from batchwire_server.sources.kinds import (
    Audio,
    Undeclared,
    Unplaced,
    check_kinds,
    declare,
    traits_of,
)
from batchwire_server.sources.object_kinds import spelling_of
from batchwire_server.sources.places import Keypoints


def fields_given(
    function: str, seen: dict[str, Seen], before: Schema, declared: Mapping[str, str]
) -> Schema:
    """A field that comes back under its name keeps its kind, as long as it can be of that kind."""
    check_kinds(declared)
    for name in declared:
        if name not in seen:
            raise ValueError(f"the kinds of {function}: {unknown_name('field', name, seen)}")
    returned = {name: before[name] for name in seen if name in before and name not in declared}
    kept = {name: same for name in returned if (same := _kept(name, before[name], seen[name]))}
    if any(traits_of(kind).describes_objects for kind in declared.values()):
        # Beside new boxes, the convention says anew whether the labels are theirs.
        kept = {n: kind for n, kind in kept.items() if kind != "plain" or not is_labels_name(n)}
    schema = decide(Evidence(seen, {**kept, **declared}))
    had_picture = any(field.traits.is_picture for field in before.values())
    if not had_picture and any(field.traits.is_picture for field in schema.values()):
        # Without an image, nobody had to say whether these lie on it.
        kept = {name: kind for name, kind in kept.items() if kind not in ("plain", "tensor")}
        schema = decide(Evidence(seen, {**kept, **declared}))
    for name, field in schema.items():
        old = returned.get(name)
        if old and name in kept and _is_made_by_a_step(old):
            schema[name] = _like(old, seen[name])
        elif old and name in kept and field.kind == "plain":
            schema[name] = replace(field, widens=old.widens and old.dtype == field.dtype)
        elif isinstance(field, Unplaced | Keypoints):
            made_by = getattr(old, "made_by", "") if name in kept else function
            schema[name] = replace(field, made_by=made_by)
    return schema


def _is_made_by_a_step(field: Field) -> bool:
    """Such kinds cannot be declared."""
    return field.kind == "patches" or field.traits.collation not in (
        Collation.STACKED,
        Collation.LISTED,
    )


def _like(old: Field, seen: Seen) -> Field:
    shape: list[int | None] = [None] * len(seen.shape)
    if old.has_channels:
        axis = -3 if old.channels_first else -1
        shape[axis] = seen.shape[axis]
    return replace(old, dtype=seen.dtype, shape=tuple(shape), range=None)


def _kept(name: str, old: Field, seen: Seen) -> str | None:
    """Its old kind as a declaration, if that still fits."""
    if isinstance(old, Undeclared):
        return old.kind if seen.shape else None
    if _is_made_by_a_step(old):
        return "plain" if len(seen.shape) == len(old.shape) and seen.dtype != "str" else None
    if old.kind in ("plain", "tensor") and len(seen.shape) != len(old.shape):
        return None
    if old.traits.describes_objects and seen.shape == (0,):
        return spelling_of(old)
    # Other points have other pairs.
    has_other_points = old.kind == "keypoints" and old.shape[-2] not in (None, *seen.shape[-2:-1])
    spelling = old.kind if has_other_points else spelling_of(old)
    if isinstance(old, Audio) and old.sample_rate:
        spelling = f"audio:{old.sample_rate}"
    elif (
        old.has_channels
        and len(seen.shape) == len(old.shape)
        and _like(old, seen).channels == old.channels
    ):
        spelling += ":chw" if old.channels_first else ":hwc"
    try:
        declare(name, seen, spelling, lambda sizes: False)
    except (ValueError, KeyError):
        return None
    return spelling
