"""A contact sheet of a batch: images with their classes, clips as strips, flow in colour."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from batchwire._core.codec import Batch
from batchwire._core.fields import Collation, Field, Geometry, Schema
from batchwire._core.text import printable
from batchwire_server.service.drawing_objects import has_objects, with_objects

Array = NDArray[Any]

_WIDTH, _MOST_HEIGHT = 1240, 1000  # small enough for one gRPC message, even as noise
_TILE, _GAP, _CAPTION = 146, 8, 20
_TILE_WITH_OBJECTS = 300
_MOST_FRAMES = 10
_BACKGROUND, _INK = (17, 21, 28), (214, 221, 230)


def _levels(values: Array) -> Array:
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(np.real(values).astype(np.float64), posinf=0, neginf=0)
    return np.asarray((values - values.min()) / (np.ptp(values) or 1) * 255, np.uint8)


def _false_colour(levels: Array, palette: int) -> Array:
    return cv2.applyColorMap(np.ascontiguousarray(levels), palette)[..., ::-1]


def _flow_colours(flow: Array) -> Array:
    """Hue is the direction, and saturation the speed."""
    speed = np.hypot(flow[..., 0], flow[..., 1])
    hue = np.arctan2(flow[..., 1], flow[..., 0]) % (2 * np.pi) * (179 / (2 * np.pi))
    colours = np.dstack([hue, 255 * speed / (speed.max() or 1), np.full_like(hue, 255)])
    return cv2.cvtColor(colours.astype(np.uint8), cv2.COLOR_HSV2RGB)


def _pictures(value: Array, field: Field, bgr: bool) -> list[Array]:
    if field.channels_first:
        value = np.moveaxis(value, -3, -1)
    geometry = field.traits.geometry
    if not value.size or (geometry is Geometry.LABELS and field.dtype == "bool"):
        return []
    if geometry is Geometry.VECTORS:
        return [_flow_colours(value)]
    if geometry in (Geometry.LABELS, Geometry.VALUES):
        plane = value[..., 0] if field.has_channels else value
        if geometry is Geometry.VALUES or plane.dtype.kind == "f":
            return [_false_colour(_levels(plane), cv2.COLORMAP_VIRIDIS)]
        spread = plane.astype(np.int64) * 47 % 256  # so that neighbouring classes look unlike
        return [_false_colour(spread.astype(np.uint8), cv2.COLORMAP_TURBO)]
    if field.traits.collation is Collation.PADDED:
        return [_false_colour(_levels(value.reshape(value.shape[-2:])[::-1]), cv2.COLORMAP_MAGMA)]
    if not field.traits.intensities:
        return []
    if not field.has_channels:
        return [_levels(value.reshape(-1, *value.shape[-2:])[0])] if value.ndim in (2, 3) else []
    frames = _levels(value).reshape(-1, *value.shape[-3:])
    frames = frames[:: math.ceil(len(frames) / _MOST_FRAMES)]
    if not field.traits.is_picture or frames.shape[-1] < 3:
        return list(frames[..., 0])
    groups = [frames[..., :3], frames[..., 3:]] if frames.shape[-1] == 6 else [frames[..., :3]]
    return [frame[..., ::-1] if bgr else frame for group in groups for frame in group]


def _text(codes: Array, classes: Sequence[str]) -> str:
    if classes:
        return "".join(classes[code] for code in codes[:200])
    return codes[:200].astype(np.uint8).tobytes().decode(errors="replace")


def _caption(sample: dict[str, Any], classes: Sequence[str]) -> str:
    label = sample.get("label")
    if isinstance(label, np.integer):
        return classes[int(label)] if 0 <= label < len(classes) else str(label)
    several = sample.get("labels")
    if (
        isinstance(several, np.ndarray)
        and several.dtype.kind == "f"
        and several.shape == (len(classes),)
    ):
        return ", ".join(classes[label] for label in np.flatnonzero(several).tolist())
    return str(sample.get("text", sample.get("caption", sample.get("key", ""))))


def _fitted(picture: Image.Image, width: int, height: int) -> Image.Image:
    """It keeps its aspect in a square tile, unless it would be a mere line there."""
    is_tiny = max(picture.size) < height / 2
    method = Image.Resampling.NEAREST if is_tiny else Image.Resampling.LANCZOS
    if width == height and max(picture.size) < 50 * min(picture.size):
        return ImageOps.pad(picture, (width, height), method, _BACKGROUND)
    return picture.resize((width, height), method)


def _cell(sample: dict[str, Any], schema: Schema, classes: Sequence[str], bgr: bool) -> Image.Image:
    named = [
        (name, Image.fromarray(np.ascontiguousarray(picture)).convert("RGB"))
        for name, value in sample.items()
        if isinstance(value, np.ndarray)
        for picture in _pictures(value, schema[name], bgr)
    ][:_MOST_FRAMES]
    pictures = [picture for _, picture in named]
    is_wide = not pictures or any(
        field.traits.collation is Collation.PADDED for field in schema.values()
    )
    tile = _TILE_WITH_OBJECTS if pictures and has_objects(schema) else _TILE
    side = min(tile, (_WIDTH - 2 * _GAP) // max(1, len(pictures)) - 2)
    width = 2 * side + _GAP if is_wide else side
    cell = Image.new("RGB", ((width + 2) * max(1, len(pictures)) - 2, side + _CAPTION), _BACKGROUND)
    for number, (name, picture) in enumerate(named):
        if schema[name].traits.is_picture and has_objects(schema):
            picture = with_objects(picture, side, sample, schema, classes)
        cell.paste(_fitted(picture, width, side), (number * (width + 2), 0))
    pen, font = ImageDraw.Draw(cell), ImageFont.load_default(13)
    if not pictures:
        words = _text(sample["input"], classes) if "input" in sample else str(sample)
        pen.text((0, 0), textwrap.fill(printable(words[:300]), 44), _INK, font)
    stand_in = "" if sample.get("is_real", True) else "(not real) "
    pen.text((0, side + 2), stand_in + printable(_caption(sample, classes)[:200]), _INK, font)
    return cell


def contact_sheet(
    batch: Batch, count: int, schema: Schema, classes: Sequence[str], bgr: bool, encoding: str
) -> bytes:
    """As many of the samples as fit."""
    sheet = Image.new("RGB", (_WIDTH, _MOST_HEIGHT), _BACKGROUND)
    by_row = {
        name: each
        for name, each in batch.items()
        if schema[name].traits.collation is not Collation.JOINED and len(each) == count
    }
    x = y = right = bottom = _GAP
    for row in range(count):
        cell = _cell({name: values[row] for name, values in by_row.items()}, schema, classes, bgr)
        if x + cell.width > _WIDTH:
            x, y = _GAP, bottom
        if y + cell.height > _MOST_HEIGHT:
            break
        sheet.paste(cell, (x, y))
        x += cell.width + _GAP
        right, bottom = max(right, x), max(bottom, y + cell.height + _GAP // 2)
    file = io.BytesIO()
    used = sheet.crop((0, 0, min(right, _WIDTH), min(bottom, _MOST_HEIGHT)))
    used.save(file, encoding, quality=90)
    return file.getvalue()
