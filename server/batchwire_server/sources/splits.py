"""The names that people give to splits."""

_USUAL_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "valid",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}


def split_named(name: str) -> str | None:
    """The split that a folder's name, or a word of a file's name, stands for."""
    return _USUAL_NAMES.get(name.lower())
