"""Parsing timm's RandAugment strings, such as "rand-m9-mstd0.5-inc1".

Sections that timm would silently ignore are rejected.
"""

import re
from typing import Any, NamedTuple

from batchwire._shared import checks
from batchwire._shared.message_text import shorten

_SECTION = re.compile(
    r"(mmax|inc|m|n)([0-9]{1,9})|(mstd|p)([0-9]{1,9}(?:\.[0-9]*)?)|(t)(weights|3aw|3a)"
)
_UNSCALED = ("AutoContrast", "Equalize", "Invert")
MOTIONS = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
_SCALED = ("Posterize", "Solarize", "Color", "Contrast", "Brightness", "Sharpness")
INCREASING = tuple(f"{name}Increasing" for name in _SCALED)
"""These grow stronger with the level. The plain forms weaken with it, or are mildest at level 5."""
_THREE = ("SolarizeIncreasing", "Desaturate", "GaussianBlur")
"""The three operations of timm's "3a" list."""

WEIGHTS: dict[str, dict[str, float]] = {
    "plain": dict.fromkeys((*_UNSCALED, *MOTIONS, *_SCALED, "SolarizeAdd"), 1),
    "increasing": dict.fromkeys((*_UNSCALED, *MOTIONS, *INCREASING, "SolarizeAdd"), 1),
    "3a": dict.fromkeys(_THREE, 1),
    "3aw": {
        **dict.fromkeys((*_UNSCALED, *INCREASING), 1),
        **dict(zip(MOTIONS[:3], (3, 2, 2), strict=True)),
        **dict.fromkeys(_THREE, 6),
    },
    "weights": {
        **dict.fromkeys((*_UNSCALED, *INCREASING, "SolarizeAdd"), 0.05),
        **dict.fromkeys(("ColorIncreasing", "SharpnessIncreasing", "AutoContrast"), 0.25),
        **dict(zip(MOTIONS, (3, 2, 2, 1, 1), strict=True)),
    },
}
"""The operations in each of timm's lists, with their relative probabilities."""


class TimmConfig(NamedTuple):
    """The settings in a RandAugment string, with timm's defaults for those that it leaves out."""

    magnitude: int
    deviation: float
    """The standard deviation of a normal draw around the magnitude.

    A value above 100 means a uniform draw from 0 to the magnitude instead.
    """
    max_magnitude: int
    layers: int
    """The number of operations that are drawn for each sample."""
    probability: float
    """The probability that each drawn operation is applied."""
    operations: str
    """The name of the list of operations: plain, increasing, weights, 3a or 3aw."""


def is_weighted(operations: str) -> bool:
    """Return whether the operations of this list differ in probability."""
    return len(set(WEIGHTS[operations].values())) > 1


def parse_config(text: Any) -> TimmConfig:
    """Parse a RandAugment string. Raises ValueError for an unknown or repeated section."""
    if not isinstance(text, str) or text.split("-")[0] != "rand":
        raise checks.wrong("config", 'a string such as "rand-m9-mstd0.5-inc1"', text)
    given: dict[str, str] = {}
    for section in text.split("-")[1:]:
        if not (match := _SECTION.fullmatch(section)):
            raise ValueError(
                f"config has the section {shorten(section, 40)!r}. Valid are m, n, mmax or inc "
                "with a whole number, mstd or p with a number such as 0.5, tweights, t3a and t3aw."
            )
        key, value = filter(None, match.groups())
        if key in given:
            raise ValueError(f"config gives {key} twice")
        given[key] = value
    operations = given.get("t", "increasing" if int(given.get("inc", 0)) else "plain")
    # An operation of a weighted list is drawn at most once.
    most_layers = len(WEIGHTS[operations]) if is_weighted(operations) else 64
    return TimmConfig(
        magnitude=int(given.get("m", 10)),
        deviation=float(given.get("mstd", 0)),
        max_magnitude=checks.integer("mmax", int(given.get("mmax", 0)), 0, 100) or 10,
        layers=checks.integer("n", int(given.get("n", 2)), 0, most_layers),
        probability=checks.number("p", float(given.get("p", 0.5)), 0, 1),
        operations=operations,
    )
