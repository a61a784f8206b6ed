"""Tests GaussianNoise, JPEG, ElasticTransform and the fixed crops.

The comparisons with torchvision are in tests/frameworks.
"""

import numpy as np
import pytest
from scipy import stats

from batchwire import transforms as T
from batchwire_server.errors import Refused
from batchwire_server.transforms.base import ShapeError
from batchwire_server.transforms.noise import normal_noise, uniform_noise
from support.annotated_images import write_coco
from support.harness import noise
from support.in_process import opened
from support.pipelines import apply, apply_to, run_job

GREY = np.full((2, 3, 40, 50, 3), 128, np.uint8)


def test_noise_has_its_distribution_and_never_changes():
    assert stats.kstest(normal_noise(0.3, "a", [50_001]), "norm").pvalue > 0.01
    assert stats.kstest(uniform_noise(0.3, "a", [50_001]), "uniform", (-1, 2)).pvalue > 0.01
    np.testing.assert_allclose(
        normal_noise(0.5, "image", [3]), [0.1544, 0.3431, -0.1007], atol=1e-4
    )


def test_each_sample_frame_and_field_gets_noise_of_its_own():
    both = apply_to({"a": GREY, "b": GREY}, {"a": "clip", "b": "clip"}, [T.GaussianNoise()])
    frames = np.stack(list(both.values())).reshape(12, -1)
    assert np.abs(np.corrcoef(frames) - np.eye(12)).max() < 0.06
    assert frames.std() == pytest.approx(25.5, abs=0.6)
    alone = apply_to({"b": GREY[1:]}, {"b": "clip"}, [T.GaussianNoise()], first_position=1)
    assert np.array_equal(alone["b"][0], both["b"][1])


def test_noise_never_clips_floats_of_another_scale():
    with pytest.raises(ValueError, match=r"clips floats to 0..1, but 'x' reaches 255"):
        apply(GREY[0], T.ToFloat(1), T.GaussianNoise())
    assert apply(GREY[0], T.ToFloat(1), T.GaussianNoise(clip=False)).min() > 127


def test_a_mask_follows_an_elastic_image():
    labels = noise(8, 9)[..., 0].repeat(6, 0).repeat(6, 1) // 2 + 1
    samples = {"image": np.stack([labels[..., None]] * 2), "mask": np.stack([labels] * 2)}
    step = T.ElasticTransform(200, 4, "nearest")
    made = apply_to(samples, {"image": "image", "mask": "mask"}, [step])
    assert np.array_equal(made["mask"], made["image"][..., 0])
    assert (made["mask"][0] != labels).mean() > 0.3 < (made["mask"][0] != made["mask"][1]).mean()


@pytest.mark.parametrize("step", [T.ElasticTransform(), T.FiveCrop(4)], ids=str)
def test_boxes_that_cannot_follow_are_refused(tmp_path, step):
    write_coco(tmp_path / "annotations/instances_train.json", tmp_path / "train")
    source = opened(tmp_path)["train"]
    with pytest.raises(Refused, match="cannot move 'boxes'"):
        run_job(source, [step])


def test_a_window_that_does_not_fit_is_an_error():
    with pytest.raises(ShapeError, match="41 x 41 does not fit in an image of 40 x 50"):
        apply_to({"image": GREY[0]}, {"image": "image"}, [T.TenCrop(41)])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.JPEG((80, 20)), "quality"),
        (lambda: T.JPEG(0.9), "quality"),
        (lambda: T.GaussianNoise(sigma=25), "sigma"),
        (lambda: T.ElasticTransform(sigma=(0, 2)), "positive on both axes"),
        (lambda: T.RandomResize(20, 20), "max_size"),
        (lambda: T.Letterbox(100, multiple=32), "a multiple of 32"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
