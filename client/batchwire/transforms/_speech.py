"""Transforms of audio: resampling, cropping, spectrograms and masking."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from batchwire._shared import checks
from batchwire.transforms._base import Transform


@dataclass(frozen=True)
class Spectrogram(Transform):
    """Compute the inputs and targets of a DeepSpeech-style CTC model from `audio` and `text`.

    It adds four fields. `spectrogram` is the normalised log-magnitude spectrogram, and `percentage`
    is its length as a fraction of the batch's longest. `target` holds the batch's transcripts as
    concatenated indices into `alphabet`, and `target_size` holds their lengths. `audio` and `text`
    are then sent only if `fields` names them.

    `variant` says which project's preprocessing to reproduce. `window_size` and `window_stride` are
    in seconds. The first symbol of `alphabet` is CTC's blank. Text is converted to the alphabet's
    case, and characters that the alphabet lacks are dropped, with a warning.
    """

    variant: Literal["deepspeech.pytorch", "lantern"] = "deepspeech.pytorch"
    window_size: float = 0.02
    window_stride: float = 0.01
    alphabet: Sequence[str] = f"_'{string.ascii_uppercase} "

    def _checked(self) -> dict[str, Any]:
        given = self.alphabet
        symbols = checks.names("alphabet", list(given) if isinstance(given, str) else given)
        if set(map(len, symbols)) != {1} or len(set(symbols)) < len(symbols):
            raise checks.wrong("alphabet", "different single characters", given)
        return {
            "variant": checks.choice("variant", self.variant, ["deepspeech.pytorch", "lantern"]),
            "window_size": checks.number("window_size", self.window_size, 0, 1),
            "window_stride": checks.number("window_stride", self.window_stride, 0, 1),
            "alphabet": "".join(symbols),
        }


@dataclass(frozen=True)
class Resample(Transform):
    """Resample every recording to `sample_rate` Hz.

    It also decodes recordings that a container, such as a tar or Parquet file, stores as bytes.
    """

    sample_rate: int

    def _checked(self) -> dict[str, Any]:
        return {"sample_rate": checks.integer("sample_rate", self.sample_rate, 1000, 384_000)}


@dataclass(frozen=True)
class RandomAudioCrop(Transform):
    """Take an excerpt of `seconds` seconds from a random position in the recording.

    If `pad` is true, a shorter recording is padded with silence at its end. The field `text`
    describes the whole recording, so it is dropped unless `fields` names it.
    """

    seconds: float
    pad: bool = True

    def _checked(self) -> dict[str, Any]:
        return {
            "seconds": checks.positive("seconds", self.seconds),
            "pad": checks.flag("pad", self.pad),
        }


@dataclass(frozen=True)
class LogMel(Transform):
    """Compute a log-mel spectrogram of `audio`.

    It adds `log_mel`, of shape (n_mels, frames), and `log_mel_length`, the number of frames before
    any padding. `audio` is then sent only if `fields` names it. `n_fft`, `hop_length` and
    `win_length` are in audio samples, and `win_length` defaults to `n_fft`. `f_min` and `f_max` are
    in Hz, and `f_max` defaults to half the sample rate.

    `LogMel("whisper")` computes Whisper's input from 16 kHz audio: 3,000 frames for 30 s. Only
    `n_mels` and `truncate` can be given with it. A longer recording is an error, unless `truncate`
    is true.
    """

    preset: Literal["whisper"] | None = None
    n_mels: int = 80
    n_fft: int = 400
    hop_length: int = 160
    win_length: int | None = None
    f_min: float = 0.0
    f_max: float | None = None
    truncate: bool = False

    def _checked(self) -> dict[str, Any]:
        n_fft = checks.integer("n_fft", self.n_fft, 16, 16_384)
        checked = {
            "n_mels": checks.integer("n_mels", self.n_mels, 1, 512),
            "n_fft": n_fft,
            "hop_length": checks.integer("hop_length", self.hop_length, -(-n_fft // 64), 65_536),
            "f_min": checks.number("f_min", self.f_min, 0),
            "truncate": checks.flag("truncate", self.truncate),
        }
        if self.win_length is not None:
            checked["win_length"] = checks.integer("win_length", self.win_length, 2, n_fft)
        if self.f_max is not None:
            checked["f_max"] = checks.positive("f_max", self.f_max)
        if self.preset is None:
            if self.truncate:
                raise ValueError('truncate can be used only with the preset "whisper"')
            return checked
        preset = checks.choice("preset", self.preset, ["whisper"])
        for name in ("n_fft", "hop_length", "win_length", "f_min", "f_max"):
            if getattr(self, name) != getattr(LogMel, name):
                raise ValueError(f'"whisper" sets {name}; only n_mels and truncate can be given')
        return {**checked, "preset": preset}


@dataclass(frozen=True)
class SpecAugment(Transform):
    """Mask random frequency bands and time intervals of `log_mel` or `spectrogram`.

    There are `freq_masks` bands of up to `freq_width` bins each, and `time_masks` intervals of up
    to `time_width` frames each. One interval also covers at most the fraction `time_share` of the
    frames. Masked values become `fill`, which defaults to the sample's mean. Padding is not masked,
    and time is not warped.
    """

    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 2
    time_width: int = 100
    time_share: float = 1.0
    fill: float | None = None

    def _checked(self) -> dict[str, Any]:
        return {
            "freq_masks": checks.integer("freq_masks", self.freq_masks, 0, 100),
            "freq_width": checks.integer("freq_width", self.freq_width, 0, 1 << 20),
            "time_masks": checks.integer("time_masks", self.time_masks, 0, 100),
            "time_width": checks.integer("time_width", self.time_width, 0, 1 << 20),
            "time_share": checks.number("time_share", self.time_share, 0, 1),
            "fill": None if self.fill is None else checks.number("fill", self.fill),
        }


@dataclass(frozen=True)
class SpeedPerturbation(Transform):
    """Play the recording faster or slower, by a factor that is chosen at random from `factors`.

    The pitch changes with the speed, as in Kaldi and torchaudio. The sample rate stays the same.
    """

    factors: Sequence[float] = (0.9, 1.0, 1.1)

    def _checked(self) -> dict[str, Any]:
        given = checks.items("factors", self.factors)
        return {"factors": tuple(checks.number("factors", each, 0.5, 2) for each in given)}


@dataclass(frozen=True)
class AddNoise(Transform):
    """With probability `p`, add white noise to the recording.

    `snr` is the signal-to-noise ratio in decibels, or a (min, max) range from which it is drawn. If
    a sample has several recordings, `field` must name the one that gets the noise.
    """

    snr: float | Sequence[float] = (10, 40)
    p: float = 1.0
    field: str | None = None

    def _checked(self) -> dict[str, Any]:
        given = checks.items("snr", self.snr, [1, 2])
        low = checks.number("snr", given[0], -100, 200)
        return {
            "snr": (low, checks.number("snr", given[-1], low, 200)),
            "p": checks.number("p", self.p, 0, 1),
            "field": None if self.field is None else checks.names("field", [self.field])[0],
        }
