"""Drawing a sample's instance masks, boxes and key points on its picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from batchwire._core.fields import Geometry, Schema
from batchwire_server.service import lettering
from batchwire_server.sources.inference import is_labels_name
from batchwire_server.sources.places import Array, clamped, to_corners

_MOST_OBJECTS, _MOST_NAMED, _MOST_POINTS = 200, 12, 2000
_TINT, _POINT_RADIUS = 110, 2.5


def has_objects(schema: Schema) -> bool:
    drawn = (Geometry.BOXES, Geometry.POINTS, Geometry.INSTANCES)
    return any(field.traits.geometry in drawn for field in schema.values())


def _colour(number: int) -> Any:
    """One for each object, and unlike its neighbours'."""
    return ImageColor.getrgb(f"hsv({number * 137 % 360}, 85%, 100%)")


def _names(sample: dict[str, Any], schema: Schema, classes: Sequence[str]) -> list[str]:
    for name, values in sample.items():
        if schema[name].is_per_instance and is_labels_name(name) and values.ndim == 1:
            is_known = values.dtype.kind in "iu"
            return [
                classes[label] if is_known and 0 <= label < len(classes) else str(label)
                for label in values[:_MOST_NAMED].tolist()
            ]
    return []


def with_objects(
    picture: Image.Image, side: int, sample: dict[str, Any], schema: Schema, classes: Sequence[str]
) -> Image.Image:
    """The picture with its longer side made `side`, so that lines are as wide on any picture."""
    size, scale = picture.size[::-1], side / max(picture.size)
    fitted = [max(1, round(length * scale)) for length in picture.size]
    drawn = picture.resize((fitted[0], fitted[1]), Image.Resampling.BILINEAR)

    def of(geometry: Geometry) -> dict[str, Array]:
        return {n: v for n, v in sample.items() if schema[n].traits.geometry is geometry and v.size}

    for masks in of(Geometry.INSTANCES).values():
        for number, mask in enumerate(masks[:_MOST_OBJECTS]):
            tint = Image.fromarray((mask > 0) * np.uint8(_TINT))
            drawn.paste(_colour(number), mask=tint.resize(drawn.size, Image.Resampling.BILINEAR))
    pen = ImageDraw.Draw(drawn)
    for name, boxes in of(Geometry.BOXES).items():
        corners = clamped(to_corners(boxes, schema[name].kind, size), size).reshape(-1, 4)
        _draw_boxes(drawn, corners[:_MOST_OBJECTS] * scale, _names(sample, schema, classes))
    for points in of(Geometry.POINTS).values():
        _draw_points(pen, points.reshape(-1, *points.shape[-2:])[:_MOST_OBJECTS], scale, side)
    return drawn


def _draw_boxes(picture: Image.Image, corners: Array, names: Sequence[str]) -> None:
    pen = ImageDraw.Draw(picture)
    for number, (left, top, right, bottom) in enumerate(corners.tolist()):
        if not (left < right and top < bottom):
            continue
        pen.rectangle(
            (left, top, max(left, right - 1), max(top, bottom - 1)), None, _colour(number)
        )
        if number < len(names):
            (line,), x, y = lettering.wrapped(names[number], 150, 1, 11), int(left) + 2, int(top)
            lettering.write(picture, (x + 1, y + 1), line, (0, 0, 0), 11)
            lettering.write(picture, (x, y), line, (255, 255, 255), 11)


def _draw_points(pen: ImageDraw.ImageDraw, objects: Array, scale: float, side: int) -> None:
    for number, points in enumerate(objects):
        seen = points[points[:, 2] > 0] if points.shape[-1] > 2 else points
        for x, y in (seen[:_MOST_POINTS, :2] * scale).tolist():
            if 0 <= x <= side and 0 <= y <= side:
                pen.circle((x, y), _POINT_RADIUS, _colour(number), "white")
