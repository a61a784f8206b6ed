"""A transcript is never paired with less or more than its recording."""

import io
import json

import numpy as np
import pytest
import soundfile

from batchwire_server.decoders.audio import decode_recording
from batchwire_server.errors import BadSample
from batchwire_server.storage.stored import StoredFile
from opening import configure, opened, sample
from pasting import pasted, refused
from writers import recording, write, write_speech


def encoded(kind, **options):
    soundfile.write(buffer := io.BytesIO(), recording(80_000), 16000, format=kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "kind", ["WAV", "RIFX", "WAVEX", "RF64", "W64", "NIST", "AIFF", "AU", "FLAC", "OGG", "MP3"]
)
def test_a_recording_is_whole_or_refused_in_every_container(kind):
    data = encoded("WAV", endian="BIG") if kind == "RIFX" else encoded(kind)
    assert decode_recording(data, 16000).shape == (80_000, 1)
    for kept in (len(data) // 2, len(data) * 9 // 10):
        with pytest.raises(BadSample, match=r"cut short|not a whole"):
            decode_recording(data[:kept], 16000)


def test_a_container_whose_end_cannot_be_checked_is_refused():
    with pytest.raises(BadSample, match="convert it to WAV or FLAC"):
        decode_recording(encoded("IRCAM"), 16000)


def test_a_wav_written_to_a_pipe_is_whole():
    data = bytearray(encoded("WAV"))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert len(decode_recording(bytes(data), 16000)) == 80_000


@pytest.fixture
def folder(tmp_path):
    write_speech(tmp_path, [32_000, 800]).unlink()
    return tmp_path


def speechbrain(folder, name="a.json", **more):
    entry = {"wav": "{data_root}/wav/0.wav", "wrd": "ONE", **more}
    return write(folder / name, json.dumps({"u": entry}))


@pytest.mark.parametrize(
    "part",
    [
        {"start": 16_000, "stop": 32_000},
        {"start": 0, "stop": 16_000},
        {"Start": "0.5", "End": "2.0"},
        {"offset": 0, "duration": 1.0},
        {"wav": {"file": "wav/0.wav", "start": 0, "stop": 16_000}},
    ],
)
def test_a_part_of_a_recording_is_refused(folder, part):
    assert "only a part of wav/0.wav" in refused(speechbrain(folder, **part))


@pytest.mark.parametrize(
    "whole",
    [{"start": 0, "stop": 32_000}, {"offset": "0.0", "duration": "2.00"}, {"start": None}],
)
def test_an_entry_that_spans_its_recording_is_served(folder, whole):
    assert len(sample(opened(speechbrain(folder, **whole))["train"], 0)["audio"]) == 32_000


NEMO = json.dumps({"audio_filepath": "wav/0.wav", "text": "one"}) + "\n"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", NEMO, "JSON Lines"),
        ("a.json", NEMO * 2, "JSON Lines"),
        ("a.json", '{"u": {"wav": "wav/0.wav", "wrd": "A"}, "u": {}}', "the key 'u' twice"),
        ("a.csv", "wav/0.wav|Hello there, all of you.\n", "path of a transcript file"),
        ("a.csv", "file_name,transcription\nwav/0.wav,good day\n", "path of a transcript file"),
        ("a.csv", "wav/0.wav," + "word " * 999, "path of a transcript file"),
        ("a.csv", "wav/0.wav,txt/9.txt\n", "9.txt as user id"),
    ],
    ids=lambda value: value[:20],
)
def test_a_manifest_that_cannot_be_read_names_the_true_cause(folder, name, text, cause):
    assert cause in refused(write(folder / name, text))


def test_root_folder_says_where_the_paths_start(folder):
    expected = opened(speechbrain(folder))["train"].fingerprint
    assert "the key root_folder" in refused(speechbrain(folder, "lists/a.json"))
    config = configure(folder, a={"path": "lists/a.json", "root_folder": "."})
    assert opened(config)["train"].fingerprint == expected

    entries = [{"wav_path": "wav/1.wav", "transcript_path": "txt/1.txt"}]
    write(folder / "lists/a.json", json.dumps({"root_path": "/another/host", "samples": entries}))
    assert len(sample(opened(config)["train"], 0)["audio"]) == 800


def test_recordings_at_one_other_rate_are_refused_at_the_start(folder):
    for number in range(2):
        soundfile.write(folder / f"wav/{number}.wav", recording(500), 22_050)
    source = pasted(refused(folder))["train"]
    np.testing.assert_allclose(sample(source, 0)["audio"], recording(500) / 32768)


def test_what_manifests_hold_out_is_not_trained_on_unasked(folder):
    write(folder / "train.csv", "wav/0.wav,txt/0.txt\n")
    write(folder / "val.csv", "wav/1.wav,txt/1.txt\n")
    message = refused(folder)
    assert {name: source.key(0) for name, source in pasted(message).items()} == {
        "train": "wav/0.wav",
        "val": "wav/1.wav",
    }
    together = message.partition("set ")[2].partition(". To keep")[0]
    assert len(opened(write(folder / "all.toml", f"[datasets.a]\n{together}"))["train"]) == 2


def test_recordings_that_are_passed_over_are_reported(folder, caplog):
    write(folder / "wav/2.mp3", "x")
    assert len(opened(folder)["train"]) == 2
    assert "passed over 1 files that are not WAV or FLAC, such as 2.mp3" in caplog.text


def test_a_second_start_reads_no_recording(folder, monkeypatch):
    assert opened(folder)["train"].lengths.tolist() == [32_000, 800]
    monkeypatch.delattr(StoredFile, "read")
    assert opened(folder)["train"].lengths.tolist() == [32_000, 800]
