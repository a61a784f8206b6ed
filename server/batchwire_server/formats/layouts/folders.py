"""Evidence in the folders' names and shapes."""

from collections import Counter

from batchwire_server.formats.layouts.survey import Evidence, Survey
from batchwire_server.sources.base import Splits
from batchwire_server.sources.image_trees import class_of
from batchwire_server.sources.splits import split_named, split_within
from batchwire_server.storage.locations import Location

_SHARDS = {".parquet", ".tfrecord", ".tfrecords", ".record", ".arrow", ".tar", ".tgz"}
_OTHER_DATA = (
    _SHARDS
    | {".npy", ".npz", ".bin", ".h5", ".hdf5", ".flo", ".dcm", ".nii", ".exr"}
    | {".wav", ".flac", ".mp3", ".ogg", ".opus", ".mp4", ".avi", ".mov", ".mkv", ".webm"}
)
_MOST_ILLUSTRATIONS = 8


def other_data(survey: Survey) -> Evidence | None:
    """The images are only the illustrations or thumbnails of something else."""
    found = [each for each in survey.others if each.extension in _OTHER_DATA]
    count = sum(each.count for each in found)
    are_few = survey.count <= _MOST_ILLUSTRATIONS and len(survey.classes) < 2
    has_shards = any(each.extension in _SHARDS for each in found)
    if count < survey.count and not (are_few and has_shards):
        return None
    most = max(found, key=lambda each: each.count)
    return Evidence(
        f"it holds {survey.count:,} images, and {count:,} files of other data, such as "
        f"{most.path(most.examples[0])}",
        survey.place,
        ("parquet", "arrow", "webdataset", "tfrecord"),
    )


def class_without_images(survey: Survey) -> Evidence | None:
    """It would take a label, and move those of the classes after it."""
    for tree in survey.trees:
        empty = set(tree.class_folders) - {class_of(listing) for listing in tree.listings}
        for each in tree.others:
            if class_of(each) in empty:
                return Evidence(
                    f"{tree.root / class_of(each)} would be a class, but holds no image, only "
                    f"files such as {each.examples[0]}"
                )
    return None


def split_folders(folders: list[Location]) -> Splits:
    """Those of the folders whose names differ only in a split, like `train2017` and `val2017`."""
    series: dict[tuple[str, ...], Splits] = {}
    for folder in folders:
        if found := split_within(folder.name):
            series.setdefault(tuple(found[1]), {}).setdefault(found[0], []).append(folder)
    return next((splits for splits in series.values() if len(splits) > 1), {})


def classes_named_as_splits(survey: Survey) -> Evidence | None:
    """Among many classes, `bullet_train` and `test_tube` mean nothing."""
    for tree in survey.trees:
        filled = sorted({class_of(listing) for listing in tree.listings} - {""})
        splits = split_folders([tree.root / name for name in filled])
        if splits and 2 * len(list(filter(split_within, filled))) >= len(filled):
            first, second, *_ = (paths[0].name for paths in splits.values())
            is_whole = len(survey.trees) == 1 and all(len(each) == 1 for each in splits.values())
            return Evidence(
                f"{first!r} and {second!r} in {tree.root} would be classes, but name splits",
                splits if is_whole else [],
                is_plain=True,
            )
    return None


def only_class_holds_folders(survey: Survey) -> Evidence | None:
    """As when an archive is unpacked into a folder of its own."""
    if len(survey.classes) != 1:
        return None
    name = survey.classes[0]
    inner = [each for each in survey.listings if each.folder.count("/") > 1]
    if not inner:
        return None
    wrappers = {
        split: [
            tree.root / tree.class_folders[0] if len(tree.class_folders) == 1 else tree.root
            for tree in trees
        ]
        for split, trees in survey.splits.items()
    }
    is_whole = survey.paths == [tree.root for tree in survey.trees]
    return Evidence(
        f"{name!r} would be the only class, but holds folders of images, such as "
        f"{inner[0].root / inner[0].folder}",
        [path for paths in wrappers.values() for path in paths] if is_whole else wrappers,
        is_plain=True,
    )


def splits_inside_classes(survey: Survey) -> Evidence | None:
    """CLASS/SPLIT, or a folder of datasets: their test images would be trained on."""
    inside = {
        (listing.root / parts[0], split)
        for listing in survey.listings
        if len(parts := listing.folder.split("/")) > 2
        for part in parts[1:]
        if (split := split_named(part))
    }
    for folder, count in sorted(Counter(folder for folder, _ in inside).items()):
        if count > 1:
            names = " and ".join(sorted(split for each, split in inside if each == folder))
            return Evidence(f"{folder} would be a class, but holds the splits {names}")
    return None


SIGNS_FOR_ANY_MEDIA = (only_class_holds_folders, classes_named_as_splits, splits_inside_classes)
