"""Resample and RandomAudioCrop, and the helpers that find a stage's audio fields and rates."""

import importlib
import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire._shared.fields import Field
from batchwire_server.decoders.audio.whole_recording import decode_with_rate, mono
from batchwire_server.errors import BadSample
from batchwire_server.fields.kinds import Audio
from batchwire_server.runtime.arrays import Samples
from batchwire_server.runtime.server_limits import MAX_AUDIO_SAMPLES
from batchwire_server.sources.layout.media_types import RECORDINGS_OR_CONTAINERS
from batchwire_server.transforms.base import ShapeError, Step, Values, implements
from batchwire_server.transforms.stage import Stage

_RATE = re.compile(r"(^|[./])sampl(e|ing)_rate$")
_RESAMPLE_FIRST = "Put T.Resample(16000) before it."


class Recording(NamedTuple):
    """The description of a field of kind "audio"."""

    name: str
    rate: int
    """The sample rate in Hz, or 0 if it varies or is unknown."""
    rate_fields: tuple[str, ...]
    """The other fields, such as `sample_rate`, that state each sample's own rate."""
    longest: float
    """The duration of the longest recording in seconds, or 0 if it is unknown."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The fields that `checked` reads, for `Step.needs`."""
        return (self.name, *self.rate_fields)

    def checked(self, samples: Samples) -> NDArray[Any]:
        """Return the audio of a group's only sample. Raises BadSample if it states another rate."""
        for each in self.rate_fields:
            if str(samples[each][0]) not in (str(self.rate), str(float(self.rate))):
                raise BadSample(f"its {each!r} is {samples[each][0]}, not {self.rate}")
        return np.asarray(samples[self.name][0])


def _describe_recording(before: Stage, name: str) -> Recording:
    """Describe an audio field. Rate fields with the same dotted prefix are preferred to others."""
    field = before.schema[name]
    rate, longest = (field.sample_rate, field.longest) if isinstance(field, Audio) else (0, 0)
    stating = [n for n, each in before.schema.items() if _RATE.search(n) and not each.shape]
    beside = [each for each in stating if each.rpartition(".")[0] == name.rpartition(".")[0]]
    return Recording(name, rate or before.facts.sample_rate, tuple(beside or stating), longest)


def _encoded(before: Stage) -> list[str]:
    """Return the fields that still hold the undecoded bytes of an audio file."""
    fields = {name: before.schema.get(name) for name in before.facts.encoded_recordings}
    return [name for name, field in fields.items() if field and field.dtype == "uint8"]


def _unknown_rate(name: str) -> str:
    return (
        f"the sample rate of {name!r} is unknown. Declare it with the kind, such as "
        '"audio:16000" for 16 kHz.'
    )


def recordings(before: Stage) -> list[Recording]:
    """Return the audio fields. Raises ValueError if there are none, or one has no fixed rate."""
    if (encoded := _encoded(before)) and all(f.kind != "audio" for f in before.schema.values()):
        raise ValueError(
            f"{encoded[0]!r} holds undecoded audio files, which may have any rate. "
            f"{_RESAMPLE_FIRST}"
        )
    found = [_describe_recording(before, name) for name in before.of_kind("audio")]
    for each in (each for each in found if not each.rate):
        if each.rate_fields and before.facts.declared_kinds is None:
            raise ValueError(f"the recordings differ in sample rate. {_RESAMPLE_FIRST}")
        raise ValueError(_unknown_rate(each.name))
    return found


def only_recording(before: Stage) -> Recording:
    """Return the only audio field. Raises ValueError as `recordings` does, or for several."""
    if len(found := recordings(before)) > 1:
        names = ", ".join(each.name for each in found)
        raise ValueError(f"it needs one field of kind audio, not {names}")
    return found[0]


def resampled(audio: NDArray[Any], rate: float, wanted: int) -> NDArray[np.float32]:
    """Resample audio from one rate to another."""
    audio = np.ascontiguousarray(audio, np.float32)
    if rate == wanted:
        return audio
    if not 100 <= rate <= 1e6:
        raise BadSample(f"its sample rate is {rate:g}")
    if len(audio) * wanted / rate > MAX_AUDIO_SAMPLES:
        raise ShapeError(f"it would have over {MAX_AUDIO_SAMPLES:,} samples")
    soxr = importlib.import_module("soxr")  # It is imported late, as few jobs need it.
    return np.asarray(soxr.resample(audio, rate, wanted, quality="HQ"))


def _stated_rate(recording: Recording, samples: Samples) -> float:
    try:
        return float(samples[recording.rate_fields[0]][0])
    except ValueError:
        raise BadSample(f"its {recording.rate_fields[0]!r} is not a number") from None


@implements(T.Resample, values=Values.KEPT)
def resample(spec: T.Resample, before: Stage) -> Step:
    """Plan Resample, which also decodes audio files and updates the fields that state a rate."""
    wanted, encoded = spec.sample_rate, _encoded(before)
    has_decoded = any(field.kind == "audio" for field in before.schema.values())
    names = before.of_kind("audio") if has_decoded or not encoded else ()
    decoded = [_describe_recording(before, name) for name in names]
    for each in decoded:
        if not each.rate and len(each.rate_fields) != 1:
            raise ValueError(_unknown_rate(each.name))
    # WebDataset names a field after its file's extension, such as "flac". If there is only one such
    # field, its decoded form is called "audio".
    is_lone = len(encoded) == 1 and "audio" not in before.schema
    is_renamed = is_lone and RECORDINGS_OR_CONTAINERS.is_name(f"x.{encoded[0]}")
    origins = {"audio" if is_renamed else name: name for name in encoded}
    stating = [n for n, each in before.schema.items() if _RATE.search(n) and not each.shape]

    def apply(samples: Samples, draws: Draws) -> Samples:
        made: Samples = {name: np.array([wanted], np.int64) for name in stating}
        for name, origin in origins.items():
            if origin in samples:
                audio, own_rate = decode_with_rate(samples[origin][0].tobytes())
                made[name] = resampled(mono(audio), own_rate, wanted)[None]
        for each in (each for each in decoded if each.name in samples):
            audio = each.checked(samples) if each.rate else samples[each.name][0]
            rate = each.rate or _stated_rate(each, samples)
            made[each.name] = resampled(audio, rate, wanted)[None]
        return made

    field = Audio("float32", (None,), "audio", sample_rate=wanted)
    produced: dict[str, Field] = dict.fromkeys(origins, field)
    produced |= {each.name: field.lasting(each.longest) for each in decoded}
    produced |= dict.fromkeys(stating, Field("int64"))
    # A format that knows its fields may have marked a recording as undeliverable because of its
    # rate, which resampling fixes. Other formats never do so for that reason.
    knows_fields = before.facts.declared_kinds is None
    repaired = [each.name for each in decoded if knows_fields]
    used_up = [origin for name, origin in origins.items() if name != origin]
    after = replace(
        before.with_fields(produced),
        facts=replace(before.facts, sample_rate=wanted, is_resampled=True, encoded_recordings=()),
        refused={name: cause for name, cause in before.refused.items() if name not in repaired},
        on_request=(*before.on_request, *used_up, *(stating if knows_fields else ())),
    )
    needs: dict[str, tuple[str, ...]] = {name: (name,) for name in stating}
    needs |= {name: (origin,) for name, origin in origins.items()}
    needs |= {each.name: each.needs for each in decoded}
    return Step(apply, after, produced, needs, one_at_a_time=True).as_pure()


@implements(T.RandomAudioCrop, values=Values.KEPT)
def random_audio_crop(spec: T.RandomAudioCrop, before: Stage) -> Step:
    """Plan RandomAudioCrop. All of a sample's audio fields use the same draw."""
    found = recordings(before)
    lengths = {each.name: round(spec.seconds * each.rate) for each in found}
    if not all(0 < length <= MAX_AUDIO_SAMPLES for length in lengths.values()):
        raise ValueError(f"a crop must have from 1 to {MAX_AUDIO_SAMPLES:,} samples")

    def apply(samples: Samples, draws: Draws) -> Samples:
        made, draw = {}, draws.uniform(1)[0, 0]
        for each in (each for each in found if each.name in samples):
            audio, length = each.checked(samples), lengths[each.name]
            start = int(draw * (max(0, len(audio) - length) + 1))
            audio = audio[start : start + length]
            made[each.name] = (np.pad(audio, (0, length - len(audio))) if spec.pad else audio)[None]
        return made

    schema, notes = dict(before.schema), []
    for name, rate, *_ in found:
        shape = (lengths[name] if spec.pad else None,)
        schema[name] = Audio(schema[name].dtype, shape, "audio", sample_rate=rate).lasting(
            spec.seconds if spec.pad else 0
        )
    if "text" in schema and "text" not in before.facts.wanted:
        del schema["text"]
        if not before.facts.wanted:
            notes = ["RandomAudioCrop leaves out 'text', which is about the whole recording"]
    needs = {each.name: each.needs for each in found}
    return Step(apply, replace(before, schema=schema), lengths, needs, notes, one_at_a_time=True)
