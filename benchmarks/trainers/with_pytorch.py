import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

import timing


def decode(path: str) -> Any:
    return decode_image(path, mode=ImageReadMode.RGB)


def photo_dataset(path: str) -> Any:
    steps = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
    return ImageFolder(path, steps, loader=decode)


def batches() -> Iterator[Any]:
    settings = timing.settings()
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(
        photo_dataset(settings["path"]),
        batch_size=settings["batch_size"],
        shuffle=True,
        num_workers=settings["workers"],
        persistent_workers=True,
    )
    while True:
        for images, _ in loader:
            yield images


if __name__ == "__main__":
    timing.report(batches)
