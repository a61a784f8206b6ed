"""WebDataset shards whose samples each hold a video."""

from collections.abc import Collection, Mapping

from batchwire_server.errors import SetupError
from batchwire_server.formats.webdataset_members import ending_named
from batchwire_server.sources.evidence import Evidence, Seen
from batchwire_server.sources.features import FeatureSource
from batchwire_server.sources.inference import decide
from batchwire_server.sources.media import VIDEOS
from batchwire_server.sources.probes import Survey
from batchwire_server.sources.video_clips import FRAMES, ClipOptions, VideoClips
from batchwire_server.sources.video_sets import VideoSet


def video_members(
    surveys: Mapping[str, Survey], samples: int, wanted: Collection[str]
) -> list[str]:
    """The fields that hold each sample's one video, such as `mp4` and `webm`, if it is wanted."""
    found = [
        name
        for name, survey in surveys.items()
        if all(_is_video(ending) for ending in survey.examples)
    ]
    is_wanted = FRAMES not in surveys and (not wanted or FRAMES in wanted)
    has_one_each = samples < 2 * sum(surveys[name].count for name in found) <= 2 * samples
    is_one_view = len({name.rpartition(".")[0] for name in found}) == 1
    return found if is_wanted and has_one_each and is_one_view else []


def _is_video(ending: str) -> bool:
    return VIDEOS.is_name(f"member.{ending_named(ending).text}")


def with_clips(shards: FeatureSource, videos: VideoSet, kinds: Mapping[str, str]) -> VideoClips:
    """The other fields are decided again, as they lie beside a picture."""
    seen = shards.evidence.seen
    probes = max((len(each.shapes) for each in seen.values()), default=1)
    shape = (ClipOptions().frames, *videos.sizes[videos.lengths.argmax()].tolist(), 3)
    clip = Seen("uint8", (shape,) * probes)
    shards.evidence = Evidence({FRAMES: clip, **seen}, {**kinds, FRAMES: "clip"})
    try:
        shards.schema = decide(shards.evidence)
    except ValueError as error:
        raise SetupError(f"{shards.key(0)}: {error}") from None
    shards.stored_names = [FRAMES, *shards.stored_names]
    videos.report(shards.key)
    return VideoClips(videos, shards)
