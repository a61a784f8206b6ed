"""FiveCrop and TenCrop, which make fixed views of an image for evaluation."""

from dataclasses import replace
from typing import cast

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire_server.fields.coordinates import Size
from batchwire_server.runtime.arrays import Samples
from batchwire_server.transforms.base import ShapeError, Step, Values, implements
from batchwire_server.transforms.branches import image_to_view
from batchwire_server.transforms.image.canvas import Array, mirror_columns
from batchwire_server.transforms.stage import Stage, channels_last
from batchwire_server.transforms.views import with_views


def _five_crops(images: Array, size: Size) -> list[Array]:
    (height, width), (rows, columns) = images.shape[1:3], size
    down, across = height - rows, width - columns
    if min(down, across) < 0:
        raise ShapeError(
            f"a window of {rows} x {columns} does not fit in an image of {height} x {width}. "
            "Resize to a larger size first."
        )
    corners = [(0, 0), (0, across), (down, 0), (down, across), (round(down / 2), round(across / 2))]
    return [images[:, top : top + rows, left : left + columns] for top, left in corners]


@implements(T.FiveCrop, T.TenCrop, values=Values.KEPT)
def fixed_crops(spec: T.FiveCrop | T.TenCrop, before: Stage) -> Step:
    """Plan either transform, as a step that replaces `image` with five or ten views."""
    image, size = channels_last({"image": image_to_view(before)})["image"], cast(Size, spec.size)
    names = [f"view{n}" for n in range(1, 11 if isinstance(spec, T.TenCrop) else 6)]

    def apply(samples: Samples, draws: Draws) -> Samples:
        crops = _five_crops(images := samples["image"], size)
        if isinstance(spec, T.TenCrop):
            flipped = images[:, ::-1] if spec.vertical_flip else mirror_columns(images)
            crops += _five_crops(flipped, size)
        return dict(zip(names, crops, strict=True))

    views = dict.fromkeys(names, replace(image, shape=(*size, *image.shape[2:])))
    return Step(apply, with_views(before, views), names, dict.fromkeys(names, ("image",)))
