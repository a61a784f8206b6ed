"""The media types that a sample can be, and the file extensions of each."""

from typing import NamedTuple

from batchwire_server.decoders.image.pillow_open import IMAGE_EXTENSIONS
from batchwire_server.decoders.video.demuxer import VIDEO_EXTENSIONS
from batchwire_server.storage import files


class Media(NamedTuple):
    """A type of media file, such as images."""

    noun: str
    """The word for one such file in messages."""
    extensions: frozenset[str]

    def is_name(self, name: str) -> bool:
        """Return whether a file name has one of this type's extensions."""
        return files.extension(name) in self.extensions


IMAGES = Media("image", IMAGE_EXTENSIONS)
VIDEOS = Media("video", VIDEO_EXTENSIONS)
RECORDINGS = Media(
    "recording",
    frozenset({".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".sph"})
    | {".aac", ".m4a", ".m4b", ".mka", ".weba"},
)
MEDIA_TYPES = IMAGES.extensions | VIDEOS.extensions | RECORDINGS.extensions
RECORDINGS_OR_CONTAINERS = Media("recording", RECORDINGS.extensions | {".mkv", ".mp4", ".webm"})
"""Recordings, plus the video containers that may hold only audio.

Use this where the files are already known to be read for their sound.
"""
