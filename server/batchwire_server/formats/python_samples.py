"""From the items of a Python dataset to samples and their fields."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchwire._core.fields import Schema
from batchwire_server.core import user_code
from batchwire_server.errors import SetupError
from batchwire_server.sources.evidence import Evidence
from batchwire_server.sources.fingerprints import kinds_variants, words_for_samples
from batchwire_server.sources.inference import decide
from batchwire_server.sources.samples import Sample, observe, plain_sample


def as_sample(item: Any, names: Sequence[str]) -> Sample:
    if isinstance(item, Mapping):
        return plain_sample({name: item[name] for name in names or item})
    items = item if isinstance(item, tuple | list) else (item,)
    names = names or getattr(item, "_fields", ())
    if len(names) != len(items):
        raise user_code.UserError(
            f"a sample has {len(items)} item(s). Name each, such as fields = "
            '["image", "label"], in the configuration.'
        )
    return plain_sample(dict(zip(names, items, strict=True)))


def class_names(dataset: Any) -> list[str]:
    features = getattr(dataset, "features", None)
    names = getattr(features.get("label"), "names", None) if isinstance(features, Mapping) else None
    return [str(name) for name in names or getattr(dataset, "classes", ())]


def describe(
    probes: Sequence[Sample], kinds: Mapping[str, str], classes: Sequence[str]
) -> tuple[Evidence, Schema, list[dict[str, str]]]:
    """The fields, and the fingerprint's words for them: from with no `kinds` line to with all."""
    evidence = Evidence(observe(probes), kinds).with_classes(classes)
    try:
        schema = decide(evidence)
    except ValueError as error:
        raise SetupError(f"kinds: {error}") from None
    words = [words_for_samples(probes, each, classes) for each in kinds_variants(kinds)]
    return evidence, schema, words
