"""Well-known layouts. Each is no more than the keys that a configuration would give."""

from dataclasses import dataclass
from typing import Any

from batchwire_server.sources.splits import split_named
from batchwire_server.storage import files
from batchwire_server.storage.locations import Location

_MOST_WRAPPERS = 4
PAPERS = ("readme", "licen", "citation", "changelog", "dataset_info", "copying")
_NOT_DATA = (".md", ".pdf", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")


@dataclass(frozen=True)
class Layout:
    name: str
    signs: tuple[str, ...]
    """Files and folders that together show it."""
    format: str
    keys: dict[str, Any]

    def keys_at(self, root: Location) -> dict[str, Any]:
        keys = {"format": self.format, **self.keys}
        for key in keys.keys() & {"palette_file", "root_folder"}:
            keys[key] = str(root / keys[key])
        if "splits" in keys:
            paths = {name: root / each for name, each in keys["splits"].items()}
            keys["splits"] = {name: [path] for name, path in paths.items() if files.exists(path)}
        return keys


def _cityscapes(images: str, masks: str) -> Layout:
    keys = {
        "images": f"{images}/{{split}}",
        "masks": f"{masks}/{{split}}",
        "image_ending": "_leftImg8bit",
        "mask_ending": "_gtFine_labelIds",
        "without_masks": ["test"],  # its masks mark only the car and the picture's edge
    }
    return Layout("Cityscapes", (images, masks), "segmentation", keys)


def _camvid(images: str, masks: str, palette: str) -> Layout:
    keys = {"images": images, "masks": masks, "mask_ending": "_L", "palette_file": palette}
    signs = (images.format(split="train"), masks.format(split="train"), palette)
    return Layout("CamVid", signs, "segmentation", keys)


def _ucf101(lists: str, videos: str) -> Layout:
    splits = {name: f"{lists}{name}list01.txt" for name in ("train", "test")}
    keys = {"splits": splits, "root_folder": videos, "labels": "folders"}
    signs = (*splits.values(), videos if lists else "classInd.txt")
    return Layout("the first of UCF-101's three folds", signs, "video-table", keys)


LAYOUTS = [
    Layout(
        "Tiny-ImageNet",
        ("train", "val/val_annotations.txt", "val/images"),
        "image-table",
        {
            "splits": {"train": "train", "val": "val/val_annotations.txt", "test": "test/images"},
            "label_column": "2",
        },
    ),
    Layout(
        "Tiny-ImageNet's validation folder",
        ("val_annotations.txt", "images"),
        "image-table",
        {"splits": {"val": "val_annotations.txt"}, "label_column": "2"},
    ),
    Layout(
        "Food-101",
        ("images", "meta/train.txt", "meta/test.txt", "meta/classes.txt", "meta/train.json"),
        "image-table",
        {
            "splits": {"train": "meta/train.txt", "test": "meta/test.txt"},
            "root_folder": "images",
            "extension": ".jpg",
            "labels": "folders",
        },
    ),
    _ucf101("ucfTrainTestlist/", "UCF-101"),
    _ucf101("", "../UCF-101"),
    _cityscapes("leftImg8bit", "gtFine"),
    _cityscapes("leftImg8bit_trainvaltest/leftImg8bit", "gtFine_trainvaltest/gtFine"),
    _camvid("{split}", "{split}_labels", "class_dict.csv"),
    _camvid("701_StillsRaw_full", "LabeledApproved_full", "label_colors.txt"),
    Layout(
        "mmsegmentation",
        ("img_dir", "ann_dir"),
        "segmentation",
        {"images": "img_dir", "masks": "ann_dir"},
    ),
]


def layout_at(path: Location) -> Layout | None:
    if not files.is_folder(path):
        return None
    there = {*files.names_in(path), *(folder.name for folder in files.subfolders(path))}
    for layout in LAYOUTS:
        if there.issuperset(sign.partition("/")[0] for sign in layout.signs) and all(
            files.exists(path / sign) for sign in layout.signs
        ):
            return layout
    return None


def inside_wrappers(path: Location) -> list[Location]:
    """Each folder below it that is alone but for papers and the archive that it came from."""
    found: list[Location] = []
    while files.is_folder(path) and len(found) < _MOST_WRAPPERS:
        names, folders = files.names_in(path), files.subfolders(path)
        if len(folders) != 1 or split_named(folders[0].name) or not all(map(_is_no_data, names)):
            break
        found.append(path := folders[0])
    return found


def _is_no_data(name: str) -> bool:
    return name.lower().startswith(PAPERS) or files.extension(name) in _NOT_DATA
