"""Tests Letterbox and RandomHSV against their definitions."""

import colorsys

import numpy as np
import pytest

from batchwire import transforms as T
from batchwire._shared.draws import Draws
from support.harness import difference, noise
from support.painted_objects import scene, through
from support.pipelines import apply


@pytest.mark.parametrize(
    ("step", "inner", "padding"),
    [
        (T.Letterbox(64), (48, 64), (0, 8, 0, 8)),
        (T.Letterbox(100), (75, 100), (0, 12, 0, 13)),
        (T.Letterbox((60, 101)), (60, 80), (10, 0, 11, 0)),
        (T.Letterbox(320), (240, 320), (0, 40, 0, 40)),
        (T.Letterbox(320, enlarge=False), (120, 160), (80, 100, 80, 100)),
        (T.Letterbox(320, multiple=32), (240, 320), (0, 8, 0, 8)),
    ],
)
def test_a_letterbox_is_a_resize_and_even_padding(step, inner, padding):
    made, expected = (
        through(scene(0), e) for e in ([step], [T.Resize(inner), T.Pad(padding, 114)])
    )
    for name, values in expected.items():
        np.testing.assert_array_equal(made[name], values)


def test_a_sliver_keeps_one_row():
    made = apply(np.zeros((1, 1, 900, 3), np.uint8), T.Letterbox(8))[0, ..., 0]
    assert (made == 0).sum(axis=1).tolist() == [0, 0, 0, 1 * 8, 0, 0, 0, 0]


def test_hsv_gains_follow_their_definition():
    image, limits = noise(6, 7), np.array([0.2, 0.7, 0.4])
    made = apply(np.stack([image] * 20), T.RandomHSV(*limits))
    all_gains = limits * (2 * Draws(0, 0, np.arange(20, dtype=np.uint64)).uniform(3) - 1)
    stored = np.array([colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3) / 255])
    for ours, (turn, *gains) in zip(made, all_gains, strict=True):
        changed = np.c_[(stored[:, 0] + turn) % 1, (stored[:, 1:] * np.add(gains, 1)).clip(0, 1)]
        expected = 255 * np.reshape([colorsys.hsv_to_rgb(*each) for each in changed], image.shape)
        # One of OpenCV's 180 hues is up to 8.5 levels.
        assert difference(ours, expected).max() < 15
        assert difference(ours, expected).mean() < 3
    assert np.array_equal(apply(image[None], T.RandomHSV(0, 0, 0))[0], image)
