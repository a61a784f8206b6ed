"""Resizes, crops, pads and flips, with the same arithmetic as torchvision.

Most of these transforms are written twice, and both forms must give the same bytes. `apply` works
on arrays of any field through a `Canvas`. `fuse` only adds the step to a `FusedGeometry`, so that
the kernel can do several steps of a uint8 picture in one call.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire._shared.fields import Field, Geometry
from batchwire.transforms._geometry import nearest_buckets
from batchwire_server.fields.coordinates import flip_pairs_of
from batchwire_server.kernels.crop_arrays import Windows
from batchwire_server.kernels.fused_geometry import FusedGeometry
from batchwire_server.kernels.library import FILTERS
from batchwire_server.runtime.arrays import Samples, stack
from batchwire_server.transforms.base import Fuser, ShapeError, Step, Values, implements
from batchwire_server.transforms.image.canvas import Canvas, KnownSize, check_output_size, size_of
from batchwire_server.transforms.stage import Stage
from batchwire_server.transforms.undeliverable_fields import Cause

Pair = tuple[int, int]
Box = tuple[int, int, int, int]
"""A crop's (top, left, height, width), in pixels."""
_CROP_ATTEMPTS = 10
_BOX_DRAWS = 2 + 2 * _CROP_ATTEMPTS


def _resized_size(size: Any, max_size: int | None, height: int, width: int) -> Pair:
    """Return the size that Resize gives an image with these arguments."""
    if not isinstance(size, int | None):
        return cast(Pair, size)
    short, long = sorted((height, width))
    if size is not None:
        short, long = size, size * long // short
    if max_size is not None and (long > max_size or size is None):
        short, long = max(1, max_size * short // long), max_size
    return (long, short) if width <= height else (short, long)


def _resize_step(
    before: Stage,
    interpolation: str,
    size_for: Callable[[int, int, Sequence[float]], Pair],
    draws_needed: int = 0,
    size: KnownSize = (None, None),
    short_side: int | None = None,
) -> Step:
    """Return a step that resizes each sample to the size that `size_for` computes.

    `size_for` takes a sample's height, width and draws. If it needs any draws, sizes differ between
    samples, so the step takes one sample at a time. `size` and `short_side` are as for
    `Canvas.step`.
    """
    canvas = Canvas(before)

    def apply(samples: Samples, draws: Draws) -> Samples:
        numbers = draws.uniform(draws_needed)[0].tolist() if draws_needed else []
        return canvas.resize(samples, size_for(*size_of(samples), numbers), interpolation)

    def fuse(geometry: FusedGeometry, draws: Sequence[float]) -> bool:
        return geometry.resize(*size_for(*geometry.size, draws), interpolation)

    fuser = Fuser(fuse, draws_needed) if interpolation in FILTERS else None
    step = canvas.step(apply, size, short_side)
    return replace(step, fuser=fuser, one_at_a_time=draws_needed > 0)


@implements(T.Resize, values=Values.KEPT)
def resize(spec: T.Resize, before: Stage) -> Step:
    """Plan Resize. The resulting size is known in advance unless it depends on each image's."""

    def size_for(height: int, width: int, draws: Sequence[float]) -> Pair:
        return _resized_size(spec.size, spec.max_size, height, width)

    height, width = Canvas(before).known_size
    if isinstance(spec.size, int | None) and not (height and width):
        step = _resize_step(before, spec.interpolation, size_for, short_side=spec.size)
    else:
        size = _resized_size(spec.size, spec.max_size, height or 0, width or 0)
        step = _resize_step(before, spec.interpolation, size_for, size=size)
    return replace(step, draft_side=int(np.max(spec.size or spec.max_size or 0))).as_pure()


@implements(T.ResizeToBucket, values=Values.KEPT)
def resize_to_bucket(spec: T.ResizeToBucket, before: Stage) -> Step:
    """Plan ResizeToBucket. With a random crop, its two draws place the window."""
    canvas, buckets, is_random = Canvas(before), spec.buckets(), spec.crop == "random"

    @functools.lru_cache(4096)
    def sizes_for(height: int, width: int) -> tuple[Pair, Pair]:
        """Return the bucket, and the size at which an image covers it."""
        bucket = buckets[nearest_buckets(buckets, np.array([width / height]))[0]]
        scale = max(bucket[0] / height, bucket[1] / width)
        return bucket, (int(height * scale + 0.5), int(width * scale + 0.5))

    def corner(bucket: Pair, covering: Pair, draws: Sequence[float]) -> list[int]:
        spare = [covering[0] - bucket[0], covering[1] - bucket[1]]
        if is_random:
            return [int(draw * (each + 1)) for draw, each in zip(draws, spare, strict=True)]
        return [each // 2 for each in spare]

    def apply(samples: Samples, draws: Draws) -> Samples:
        bucket, covering = sizes_for(*size_of(samples))
        rows = draws.uniform(2).tolist() if is_random else [[]]
        tops, lefts = np.array([corner(bucket, covering, row) for row in rows]).T
        return canvas.crop(
            canvas.resize(samples, covering, spec.interpolation), tops, lefts, bucket
        )

    def fuse(geometry: FusedGeometry, draws: Sequence[float]) -> bool:
        bucket, covering = sizes_for(*geometry.size)
        top, left = corner(bucket, covering, draws)
        return geometry.resize(*covering, spec.interpolation) and geometry.crop(top, left, *bucket)

    height, width = canvas.known_size
    size = sizes_for(height, width)[0] if height and width else (None, None)
    fuser = Fuser(fuse, 2 * is_random) if spec.interpolation in FILTERS else None
    step = replace(canvas.step(apply, size), fuser=fuser)
    return step if is_random else step.as_pure()


def _scaled(height: int, width: int, factor: float) -> Pair:
    return max(1, int(height * factor)), max(1, int(width * factor))


@implements(T.ScaleJitter, values=Values.KEPT)
def scale_jitter(spec: T.ScaleJitter, before: Stage) -> Step:
    """Plan ScaleJitter, whose one draw picks the scale factor."""
    (widest, tallest), (low, high) = cast(Pair, spec.target_size), spec.scale_range

    def size_for(height: int, width: int, draws: Sequence[float]) -> Pair:
        scale = low + (high - low) * draws[0]
        return _scaled(height, width, min(tallest / height, widest / width) * scale)

    return _resize_step(before, spec.interpolation, size_for, 1)


@implements(T.RandomShortestSize, values=Values.KEPT)
def random_shortest_size(spec: T.RandomShortestSize, before: Stage) -> Step:
    """Plan RandomShortestSize, whose one draw picks the shorter side."""
    sides = cast(Sequence[int], spec.min_size)

    def size_for(height: int, width: int, draws: Sequence[float]) -> Pair:
        factor = sides[int(draws[0] * len(sides))] / min(height, width)
        return _scaled(height, width, min(factor, (spec.max_size or math.inf) / max(height, width)))

    return _resize_step(before, spec.interpolation, size_for, 1)


@implements(T.RandomResize, values=Values.KEPT)
def random_resize(spec: T.RandomResize, before: Stage) -> Step:
    """Plan RandomResize, whose one draw picks the shorter side."""

    def size_for(height: int, width: int, draws: Sequence[float]) -> Pair:
        side = spec.min_size + int(draws[0] * (spec.max_size - spec.min_size))
        return _resized_size(side, None, height, width)

    return _resize_step(before, spec.interpolation, size_for, 1)


@implements(T.Letterbox, values=Values.KEPT)
def letterbox(spec: T.Letterbox, before: Stage) -> Step:
    """Plan Letterbox. An odd pixel of padding goes to the right or the bottom."""
    canvas, size, fill = Canvas(before), cast(Pair, spec.size), cast(Sequence[float], spec.fill)
    canvas.check_fill(fill)

    def fitted(height: int, width: int) -> tuple[Pair, Sequence[int]]:
        """Return the image's new size, and its padding."""
        scale = min(size[0] / height, size[1] / width, math.inf if spec.enlarge else 1)
        inner = max(1, round(height * scale)), max(1, round(width * scale))
        rows, columns = size[0] - inner[0], size[1] - inner[1]
        if spec.multiple:
            rows, columns = rows % spec.multiple, columns % spec.multiple
        return inner, (columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2)

    def apply(samples: Samples, draws: Draws) -> Samples:
        inner, sides = fitted(*size_of(samples))
        return canvas.pad(canvas.resize(samples, inner, spec.interpolation), sides, fill)

    def fuse(geometry: FusedGeometry, draws: Sequence[float]) -> bool:
        inner, sides = fitted(*geometry.size)
        fills = partial(canvas.fill_of, fill=fill)
        return geometry.resize(*inner, spec.interpolation) and geometry.pad(sides, fills)

    step = canvas.step(apply, (None, None) if spec.multiple else size)
    return replace(step, fuser=Fuser(fuse) if spec.interpolation in FILTERS else None).as_pure()


@implements(T.CenterCrop, values=Values.KEPT)
def center_crop(spec: T.CenterCrop, before: Stage) -> Step:
    """Plan CenterCrop, which first pads an image that is too small."""
    canvas = Canvas(before)
    size, fills = cast(Pair, spec.size), partial(canvas.fill_of, fill=(0,))

    def placed(height: int, width: int) -> tuple[Sequence[int], int, int]:
        """Return the padding, and the window's top and left in the padded image."""
        rows, columns = max(0, size[0] - height), max(0, size[1] - width)
        sides = (columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2)
        return sides, round((height + rows - size[0]) / 2), round((width + columns - size[1]) / 2)

    def apply(samples: Samples, draws: Draws) -> Samples:
        sides, top, left = placed(*size_of(samples))
        return canvas.crop(canvas.pad(samples, sides), np.array([top]), np.array([left]), size)

    def fuse(geometry: FusedGeometry | Windows, draws: Any) -> bool:
        sides, top, left = placed(*geometry.size)
        return geometry.pad(sides, fills) and geometry.crop(top, left, *size)

    return replace(canvas.step(apply, size), fuser=Fuser(fuse, takes_windows=True)).as_pure()


@implements(T.RandomCrop, values=Values.KEPT)
def random_crop(spec: T.RandomCrop, before: Stage) -> Step:
    """Plan RandomCrop. The job is refused at once if the images are known to be too small."""
    canvas = Canvas(before)
    size, fill = cast(Pair, spec.size), cast(Sequence[float], spec.fill)
    left, top, right, bottom = cast(Sequence[int], spec.padding)
    canvas.check_fill(fill)
    check_output_size(top + bottom + 1, left + right + 1)

    def shortfall(height: float, width: float) -> tuple[Any, Any]:
        return max(0, size[0] - height - top - bottom), max(0, size[1] - width - left - right)

    def too_small(what: str) -> str:
        return (
            f"a window of {size[0]} x {size[1]} does not fit in {what}. Resize to a larger size "
            "first, or pass pad_if_needed=True."
        )

    known_height, known_width = canvas.known_size
    if not spec.pad_if_needed:
        if any(shortfall(known_height or math.inf, known_width or math.inf)):
            raise ValueError(too_small(f"images of {known_height} x {known_width}"))
        if before.short_side and all(shortfall(before.short_side, before.short_side)):
            raise ValueError(too_small(f"images whose shorter side is {before.short_side}"))

    def apply(samples: Samples, draws: Draws) -> Samples:
        rows, columns = shortfall(*size_of(samples))
        if (rows or columns) and not spec.pad_if_needed:
            raise ShapeError(too_small("an image of {} x {}".format(*size_of(samples))))
        sides = (left + columns, top + rows, right + columns, bottom + rows)
        height, width = size_of(samples)
        padded = (height + sides[1] + sides[3], width + sides[0] + sides[2])
        tops, lefts = (draws.uniform(2) * (np.subtract(padded, size) + 1)).astype(np.int64).T
        if spec.padding_mode == "constant" and any(sides):
            check_output_size(*padded)
            return canvas.crop_or_pad(samples, tops - sides[1], lefts - sides[0], size, fill)
        return canvas.crop(canvas.pad(samples, sides, fill, spec.padding_mode), tops, lefts, size)

    fills, is_constant = partial(canvas.fill_of, fill=fill), spec.padding_mode == "constant"

    def fuse(geometry: FusedGeometry | Windows, draws: Any) -> bool:
        rows, columns = shortfall(*geometry.size)
        if (rows or columns) and not (spec.pad_if_needed and is_constant):
            return False
        if not geometry.pad((left + columns, top + rows, right + columns, bottom + rows), fills):
            return False
        rows, columns = geometry.size[0] - size[0], geometry.size[1] - size[1]
        return geometry.crop(draws[0] * (rows + 1), draws[1] * (columns + 1), *size)

    can_fuse = is_constant or not any((left, top, right, bottom))
    fuser = Fuser(fuse, draws=2, takes_windows=True) if can_fuse else None
    return replace(canvas.step(apply, size), fuser=fuser)


def choose_box(spec: T.RandomResizedCrop, height: int, width: int, draws: Sequence[float]) -> Box:
    """Choose RandomResizedCrop's box for an image of this size.

    The first two draws place the box, and each attempt takes two more for its area and aspect
    ratio. If no attempt fits, the result is a central box with the nearest allowed aspect ratio.
    """
    (low, high), (narrowest, widest) = spec.scale, spec.ratio
    for attempt in range(1, _CROP_ATTEMPTS + 1):
        area = height * width * (low + (high - low) * draws[2 * attempt])
        ratio = narrowest * (widest / narrowest) ** draws[2 * attempt + 1]
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1))
            return top, left, rows, columns
    rows = max(1, round(width / narrowest)) if width / height < narrowest else height
    columns = max(1, round(height * widest)) if width / height > widest else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns


@implements(T.RandomResizedCrop, values=Values.KEPT)
def random_resized_crop(spec: T.RandomResizedCrop, before: Stage) -> Step:
    """Plan RandomResizedCrop. The draw after those for the box picks the interpolation."""
    canvas = Canvas(before)
    size = cast(Pair, spec.size)
    methods = ("bilinear", "bicubic") if spec.interpolation == "random" else (spec.interpolation,)

    def method(draws: Sequence[float]) -> str:
        return methods[int(draws[_BOX_DRAWS] * len(methods))]

    def fuse(geometry: FusedGeometry, draws: Sequence[float]) -> bool:
        box = choose_box(spec, *geometry.size, draws)
        return geometry.crop(*box) and geometry.resize(*size, method(draws))

    def apply(samples: Samples, draws: Draws) -> Samples:
        height, width = size_of(samples)
        parts = []
        for row, numbers in enumerate(draws.uniform(_BOX_DRAWS + 1).tolist()):
            top, left, rows, columns = choose_box(spec, height, width, numbers)
            sample = {name: array[row : row + 1] for name, array in samples.items()}
            box = canvas.crop(sample, np.array([top]), np.array([left]), (rows, columns))
            parts.append(canvas.resize(box, size, method(numbers)))
        return {name: stack([part[name][0] for part in parts]) for name in samples}

    # This is the minimum of a box's shorter side, as a fraction of the picture's shorter side.
    min_share = math.sqrt(spec.scale[0] * min(spec.ratio[0], 1 / spec.ratio[1]))
    draft_side = math.ceil(max(size) / min_share) if min_share else None
    fuser = Fuser(fuse, _BOX_DRAWS + 1) if methods[0] in FILTERS else None
    return replace(canvas.step(apply, size), fuser=fuser, draft_side=draft_side)


def _has_unknown_pairs(field: Field) -> bool:
    return field.traits.geometry is Geometry.POINTS and flip_pairs_of(field) is None


@implements(T.RandomHorizontalFlip, T.RandomVerticalFlip, values=Values.KEPT)
def flip(spec: T.RandomHorizontalFlip | T.RandomVerticalFlip, before: Stage) -> Step:
    """Plan either flip. Key points become undeliverable unless their flip pairs are known."""
    canvas = Canvas(before.refusing(Cause.MIRRORED, _has_unknown_pairs) if spec.p else before)
    horizontal = isinstance(spec, T.RandomHorizontalFlip)

    def apply(samples: Samples, draws: Draws) -> Samples:
        return canvas.mirror(samples, draws.uniform(1)[:, 0] < spec.p, horizontal)

    def fuse(geometry: FusedGeometry | Windows, draws: Any) -> bool:
        return geometry.flip(horizontal, draws[0] < spec.p)

    return replace(canvas.step(apply), fuser=Fuser(fuse, draws=1, takes_windows=True))


@implements(T.Pad, values=Values.KEPT)
def pad(spec: T.Pad, before: Stage) -> Step:
    """Plan Pad, which adds the same border to every sample."""
    canvas, fill = Canvas(before), cast(Sequence[float], spec.fill)
    left, top, right, bottom = sides = cast(Sequence[int], spec.padding)
    canvas.check_fill(fill)
    check_output_size(top + bottom + 1, left + right + 1)
    height, width = canvas.known_size
    size = (height + top + bottom if height else None, width + left + right if width else None)

    def apply(samples: Samples, draws: Draws) -> Samples:
        return canvas.pad(samples, sides, fill, spec.padding_mode)

    def fuse(geometry: FusedGeometry | Windows, draws: Any) -> bool:
        return geometry.pad(sides, partial(canvas.fill_of, fill=fill))

    fuser = Fuser(fuse, takes_windows=True) if spec.padding_mode == "constant" else None
    return replace(canvas.step(apply, size), fuser=fuser).as_pure()


@implements(T.RandomZoomOut, values=Values.KEPT)
def random_zoom_out(spec: T.RandomZoomOut, before: Stage) -> Step:
    """Plan RandomZoomOut, as padding of random widths."""
    canvas, fill = Canvas(before), cast(Sequence[float], spec.fill)
    canvas.check_fill(fill)
    low, high = spec.side_range

    def sides_for(size: Pair, draws: Sequence[float]) -> Sequence[int]:
        chance, zoom, across, down = draws
        if chance >= spec.p:
            return 0, 0, 0, 0
        rows, columns = (int(n * (low + (high - low) * zoom)) - n for n in size)
        left, top = int(columns * across), int(rows * down)
        return left, top, columns - left, rows - top

    def apply(samples: Samples, draws: Draws) -> Samples:
        return canvas.pad(samples, sides_for(size_of(samples), draws.uniform(4)[0].tolist()), fill)

    def fuse(geometry: FusedGeometry, draws: Sequence[float]) -> bool:
        return geometry.pad(sides_for(geometry.size, draws), partial(canvas.fill_of, fill=fill))

    return replace(canvas.step(apply, (None, None)), fuser=Fuser(fuse, 4), one_at_a_time=True)
