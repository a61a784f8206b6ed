from collections.abc import Iterator
from typing import Any

import numpy as np

import batchwire
import timing
from batchwire import transforms as T


def batches() -> Iterator[Any]:
    settings = timing.settings()
    side, has_masks = settings["side"], settings["masks"]
    crop = [T.RandomCrop(side, pad_if_needed=True)] if has_masks else []
    loader = batchwire.Loader(
        settings["url"],
        "photos",
        batch_size=settings["batch_size"],
        transforms=[
            T.ScaleJitter(side),
            T.RandomHorizontalFlip(),
            *crop,
            T.SanitizeBoundingBoxes(),
        ],
        fields=["image", "boxes", "labels", *(["masks"] if has_masks else [])],
        ragged=["image"],
        drop_last=True,
    )
    for batch in loader.forever():
        yield np.array([image.shape for image in batch["image"]])  # what is counted has a shape


if __name__ == "__main__":
    timing.serve(batches)
