"""Tests the audio steps: log-mel spectrograms, random crops, perturbations and SpecAugment."""

import numpy as np
import pytest
from scipy import signal

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from batchwire_server.errors import Refused
from batchwire_server.fields.kinds import Audio
from batchwire_server.transforms import Stage, plan_step
from batchwire_server.transforms.audio.mel import mel_filters
from support.in_process import opened
from support.pipelines import run_job
from support.writers import recording, write_speech

LENGTHS = [150, 1601, 40_000, *range(8000, 8012)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return opened(write_speech(tmp_path_factory.mktemp("speech"), LENGTHS))["train"]


def plain_power(audio, n_fft=400, hop=160, width=400, n_mels=80):
    window = np.pad(signal.get_window("hann", width), (n_fft - width) // 2)
    padded = np.pad(audio, (n_fft // 2, n_fft - n_fft // 2), "reflect")
    frames = [padded[at : at + n_fft] * window for at in range(0, len(audio) + 1, hop)]
    power = np.abs(np.fft.rfft(frames)).T ** 2
    return np.maximum(mel_filters(16000, n_fft, n_mels, 0, 8000) @ power, 1e-10)


@pytest.mark.parametrize("sizes", [(400, 160, 400, 80), (512, 100, 400, 33), (255, 64, 255, 8)])
def test_log_mel_agrees_with_a_plain_transform(source, sizes):
    step = T.LogMel(None, sizes[3], *sizes[:3])
    for index, length in enumerate(LENGTHS[:3]):
        made = run_job(source, [step], index)
        expected = np.log(plain_power(recording(length, index) / 32768, *sizes))
        assert list(made) == ["text", "log_mel", "log_mel_length"]
        assert made["log_mel_length"] == expected.shape[1]
        np.testing.assert_allclose(made["log_mel"], expected, atol=2e-3)


def test_whispers_padding_is_as_if_it_had_been_transformed(source):
    for index, length in enumerate(LENGTHS[:2]):
        padded = np.pad(recording(length, index) / 32768, (0, 480_000 - length))
        levels = np.log10(plain_power(padded))[:, :-1]
        made = run_job(source, [T.LogMel("whisper")], index)["log_mel"]
        np.testing.assert_allclose(made, (np.maximum(levels, levels.max() - 8) + 4) / 4, atol=1e-4)


def test_whisper_cuts_a_recording_only_when_told_to(tmp_path):
    source = opened(write_speech(tmp_path, [480_160]))["train"]
    with pytest.raises(Refused, match=r"lasts 30\.01 s.*truncate=True"):
        run_job(source, [T.Resample(16000), T.LogMel("whisper")])
    assert run_job(source, [T.LogMel("whisper", truncate=True)])["log_mel_length"] == 3000
    with pytest.raises(Refused, match="have 8000 Hz"):
        run_job(source, [T.Resample(8000), T.LogMel("whisper")])


def test_a_crop_is_a_stretch_of_the_recording_without_its_transcript(source):
    starts, crop = set(), T.RandomAudioCrop(0.25)
    for index in range(3, len(LENGTHS)):
        (audio,) = run_job(source, [crop], index).values()
        whole = recording(LENGTHS[index], index).tobytes()
        starts.add(whole.index((audio * 32768).astype(np.int16).tobytes()))
        assert len(audio) == 4000
    assert len(starts) > 9
    short = run_job(source, [crop], fields=["audio", "text"])
    assert np.array_equal(short["audio"] * 32768, np.pad(recording(150), (0, 3850)))
    assert len(run_job(source, [T.RandomAudioCrop(0.25, pad=False)])["audio"]) == 150
    assert "target" not in run_job(source, [crop, T.Spectrogram()])


def test_masks_are_whole_bands_within_their_widths_and_spare_the_padding(source):
    steps = [T.LogMel("whisper"), T.SpecAugment(1, 9, 1, 100, time_share=0.2, fill=7)]
    widths = []
    for index in range(3, len(LENGTHS)):
        plain, made = (run_job(source, each, index) for each in (steps[:1], steps))
        frames, masked = made["log_mel_length"], made["log_mel"] != plain["log_mel"]
        assert not masked[:, frames:].any() and (made["log_mel"][masked] == 7).all()
        rows, columns = masked[:, :frames].all(axis=1), masked[:, :frames].all(axis=0)
        assert np.array_equal(masked[:, :frames], rows[:, None] | columns)
        widths.append((rows.sum(), columns.sum()))
    assert (np.max(widths, axis=0) <= (9, 10)).all() and len(set(widths)) > 6


def test_speed_perturbation_scales_a_tones_length_and_pitch():
    tone = np.sin(np.arange(16_000, dtype=np.float32) * (2 * np.pi * 440 / 16_000))
    stage = Stage({"audio": Audio("float32", (None,), "audio", sample_rate=16_000, longest=1)})
    step, factors = plan_step(T.SpeedPerturbation(), stage), set()
    assert step.after.schema["audio"].longest == 1 / 0.9
    for position in range(20):
        made = step.apply({"audio": tone[None]}, Draws(0, 0, np.uint64([position])))["audio"][0]
        factors.add(factor := round(16_000 / len(made), 3))
        expected = np.sin(np.arange(len(made)) * (2 * np.pi * 440 * factor / 16_000))
        np.testing.assert_allclose(made[200:-200], expected[200:-200], atol=2e-3)
    assert factors == {0.9, 1, 1.1}


def test_noise_has_the_drawn_ratio_to_the_signal(source):
    def decibels(step, index):
        clean = run_job(source, [], index)["audio"]
        added = run_job(source, [step], index)["audio"] - clean
        return (
            10 * np.log10(np.square(clean).sum() / np.square(added).sum()) if added.any() else None
        )

    assert decibels(T.AddNoise(12), 0) == pytest.approx(12, abs=1e-3)
    found = [decibels(T.AddNoise((5, 25), p=0.6), index) for index in range(len(LENGTHS))]
    assert None in found
    assert 5 <= min(filter(None, found)) < 12 < 18 < max(filter(None, found)) <= 25


def test_only_the_named_recording_gets_noise():
    field = Audio("float32", (None,), "audio", sample_rate=16_000)
    stage = Stage({"noisy": field, "clean": field})
    with pytest.raises(ValueError, match=r"field=\. They are noisy, clean"):
        plan_step(T.AddNoise(), stage)
    assert list(plan_step(T.AddNoise(field="noisy"), stage).changes) == ["noisy"]
