"""The fields that a split's parts make together."""

from collections.abc import Sequence

import numpy as np

from batchwire._core.fields import Field, Schema
from batchwire_server.errors import SetupError
from batchwire_server.formats.detection.parts import FlipPairs, Part
from batchwire_server.formats.detection.settings import DetectionSettings

BY_DEFAULT = ("image", "boxes", "labels")


def object_fields(parts: Sequence[Part], classes: Sequence[str], flags: Sequence[str]) -> Schema:
    annotated = [part for part in parts if part.is_annotated]
    if not annotated:
        return {}
    if bare := [part for part in parts if not part.is_annotated]:
        raise SetupError(
            f"{bare[0].images.path(0)} has no annotations, but is joined with paths that do"
        )
    bounds = (0, len(classes) - 1) if classes else None
    schema = {
        "boxes": Field("float32", (None, 4), "boxes:xyxy"),
        "labels": Field("int64", (None,), "per_instance", bounds),
    }
    if any(part.annotations.outlines for part in parts):
        schema["masks"] = Field("uint8", (None, None, None), "instances", (0, 1))
    if any(part.point_count or part.mixed_points for part in parts):
        count = max(part.point_count for part in parts)
        schema["keypoints"] = Field("float32", (None, count, 3), "keypoints")
    return schema | dict.fromkeys(flags, Field("bool", (None,), "per_instance"))


def image_fields(parts: Sequence[Part]) -> Schema:
    are_numbers = all(isinstance(part.image_ids, np.ndarray) for part in parts)
    return {
        "image_id": Field("int64" if are_numbers else "str"),
        "original_size": Field("int64", (2,)),
    }


def unservable(
    parts: Sequence[Part], schema: Schema, settings: DetectionSettings
) -> dict[str, str]:
    causes = {}
    if "masks" in schema and settings.missing_masks == "refuse":
        causes["masks"] = _missing_outlines(parts)
    if "keypoints" in schema:
        causes["keypoints"] = _mixed_points(parts)
    return {name: cause for name, cause in causes.items() if cause}


def _missing_outlines(parts: Sequence[Part]) -> str:
    for part in parts:
        if len(missing := np.flatnonzero(np.diff(part.annotations.outline_starts) == 0)):
            name = part.images.relative_name(part.annotations.image_of(int(missing[0])))
            return (
                f"{len(missing):,} objects have a box and no outline, such as one in {name}. "
                'Unless the dataset\'s configuration sets missing_masks = "empty" or "box", there '
                "is no 'masks'"
            )
    return ""


def _mixed_points(parts: Sequence[Part]) -> str:
    if len({(part.point_count, str(part.flip_pairs)) for part in parts}) > 1:
        return "the split's files differ in their key points, and there is no one 'keypoints'"
    return next((part.mixed_points for part in parts if part.mixed_points), "")


def flip_pairs(parts: Sequence[Part], settings: DetectionSettings) -> FlipPairs | None:
    if settings.flip_pairs is None:
        return parts[0].flip_pairs
    count = max(part.point_count for part in parts)
    highest = max((number for pair in settings.flip_pairs for number in pair), default=-1)
    if 0 < count <= highest:
        raise SetupError(
            f"flip_pairs names the point {highest}, but the objects in {parts[0].images.path(0)} "
            f"and the others have the points 0 to {count - 1}"
        )
    return settings.flip_pairs
