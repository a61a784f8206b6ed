import cv2
import numpy as np
import pytest
from batchwire_server.decoders.jpeg_window import window_decoder
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import transforms as T
from batchwire_server.decoders.images import decode_rgb
from batchwire_server.errors import BadSample
from harness import digest, noise, sample_data
from pipelines import apply

pytestmark = pytest.mark.skipif(window_decoder is None, reason="no turbojpeg wheel here")
SAMPLINGS = [getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{n}") for n in (411, 420, 422, 440, 444)]


def jpeg(height, width, channels=3, sampling=SAMPLINGS[1], restarts=0):
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling, cv2.IMWRITE_JPEG_RST_INTERVAL, restarts]
    return cv2.imencode(".jpg", noise(height, width, channels=channels), options)[1].tobytes()


@settings(max_examples=1500)
@given(
    st.tuples(st.integers(1, 90), st.integers(1, 120)),
    st.tuples(st.sampled_from([1, 3]), st.sampled_from(SAMPLINGS), st.sampled_from([0, 3])),
    st.data(),
)
def test_a_window_has_the_pixels_of_the_full_decode(size, coding, data):
    top, left = (data.draw(st.integers(0, side - 1)) for side in size)
    rows, columns = (
        data.draw(st.integers(1, size[0] - top)),
        data.draw(st.integers(1, size[1] - left)),
    )
    content = jpeg(*size, *coding)
    partial = window_decoder.decode(
        content, *size, (top, left, rows, columns), data.draw(st.booleans())
    )
    box = np.s_[top : top + rows, left : left + columns]
    assert np.array_equal(partial[box], decode_rgb(content)[box])


@pytest.mark.parametrize("box", [(0, 0, 8, 8), (80, 80, 8, 8)])
def test_damage_is_found_wherever_the_window_lies(box):
    content = jpeg(96, 96)
    for damaged in (content[:-500], content[:900] + content[1900:]):
        with pytest.raises(BadSample, match="damaged JPEG"):
            decode_rgb(damaged, window=lambda height, width: box)


def test_crops_of_the_public_photos_equal_those_of_the_full_decode(serve):
    root, crop = sample_data("photos"), T.RandomResizedCrop(64)
    loader = serve(root, "--cache", 0).loader(
        "photos", transforms=[crop], fields=["key", "image"], batch_size=400
    )
    batch = loader.batch(0)
    assert digest(loader.batch(0)) == digest(batch)  # now that the files are known to be sound
    for position, (key, image) in enumerate(zip(batch["key"], batch["image"], strict=True)):
        whole = decode_rgb((root / key).read_bytes())
        assert np.array_equal(image, apply(whole[None], crop, first_position=position)[0]), key
