"""`image-folder` where no configuration names it: it must then account for the whole tree."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from batchwire_server.decoders.images import ImageSettings
from batchwire_server.errors import BadSample, SetupError
from batchwire_server.formats.image_folder import ImageFolderFormat, scan_splits, sources_of
from batchwire_server.formats.layouts import folders, pairs, tables
from batchwire_server.formats.layouts.survey import Evidence, PathsOrSplits, Survey
from batchwire_server.sources.base import Format, Source, Splits
from batchwire_server.sources.proposals import NeedsKeys, location, one_or_all
from batchwire_server.state import State
from batchwire_server.storage.locations import Location

_OVERRULE = 'If that is no sign of another layout, set format = "image-folder".'


def _evidence(survey: Survey, state: State) -> Iterator[Evidence | None]:
    """The most telling first. None of it lists a folder of images again."""
    yield tables.tables(survey)
    yield pairs.annotations(survey)
    yield tables.json_annotations(survey)
    yield folders.other_data(survey)
    yield folders.only_class_holds_folders(survey)
    yield pairs.masks_among_images(survey, state)
    yield pairs.masks_in_folders(survey, state)
    yield folders.class_without_images(survey)
    yield folders.classes_named_as_splits(survey)
    yield folders.splits_inside_classes(survey)
    yield folders.class_spelt_twice(survey)


class GuardedImageFolder(ImageFolderFormat):
    def __init__(self, formats: Callable[[], list[Format[Any]]]) -> None:
        self._formats = formats

    def open_paths(
        self, paths: list[Location], settings: ImageSettings, state: State
    ) -> dict[str, Source]:
        splits: Splits = {}
        for path in paths:
            for name, found in self.find_splits(path, settings).items():
                splits.setdefault(name, []).extend(found)
        return self._open(Survey(paths, scan_splits(splits)), settings, state)

    def open(self, splits: Splits, settings: ImageSettings, state: State) -> dict[str, Source]:
        return self._open(Survey([], scan_splits(splits)), settings, state)

    def _open(self, survey: Survey, settings: ImageSettings, state: State) -> dict[str, Source]:
        evidence = next(filter(None, _evidence(survey, state)), None)
        if not evidence:
            return sources_of(survey.splits, settings, state)
        where = survey.paths[0] if survey.paths else survey.trees[0].root
        cause = f"{where} is not plainly a folder of images: {evidence.cause}"
        raise self._refusal(cause, evidence, settings, state)

    def _refusal(
        self, cause: str, evidence: Evidence, settings: ImageSettings, state: State
    ) -> SetupError:
        """A configuration is proposed only after it has been tried."""
        reader = self._reader(evidence)
        if not reader:
            return SetupError(f"{cause}. {_OVERRULE}")
        keys = {"format": reader.name, **_as_written(evidence.place), **evidence.keys}
        names = {field.name for field in dataclasses.fields(reader.settings)}
        kept = {key: value for key, value in vars(settings).items() if key in names}
        its_settings = reader.settings(**kept, **evidence.keys)
        try:
            if isinstance(evidence.place, dict):
                reader.open(evidence.place, its_settings, state)
            else:
                reader.open_paths(evidence.place, its_settings, state)
        except NeedsKeys as more:
            if more.keys.keys() & {"path", "splits"}:
                keys = {key: value for key, value in keys.items() if key not in ("path", "splits")}
            return NeedsKeys(f"{cause}. {more.advice}", {**keys, **more.keys})
        except (SetupError, BadSample, OSError) as error:
            tail = "" if reader is self else f" {_OVERRULE}"
            return SetupError(f"{cause}. {str(error).rstrip('.')}.{tail}")
        return NeedsKeys(f"{cause}. {_OVERRULE} To read it as it is laid out", keys)

    def _reader(self, evidence: Evidence) -> Format[Any] | None:
        if not (place := evidence.place):
            return None
        readers = [each for each in self._formats() if each.name in evidence.formats]
        if len(readers) == 1:
            return readers[0]
        first = next(iter(place.values()))[0] if isinstance(place, dict) else place[0]
        return next((each for each in readers if each.recognises(first)), None)


def _as_written(place: PathsOrSplits) -> dict[str, Any]:
    return location(place) if isinstance(place, dict) else {"path": one_or_all(place)}
