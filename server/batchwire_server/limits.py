"""What one request or file may ask of the server. docs/guarantees.md lists them."""

from batchwire._feed import MAX_PREFETCH
from batchwire._loader import MAX_BATCH_SIZE

__all__ = ["MAX_BATCH_SIZE", "MAX_PREFETCH"]

MAX_STREAMS = 2048
MAX_REQUEST_BYTES = 1 << 20
MAX_SECONDS_TO_JOB = 10
MAX_TRANSFORMS = 64
MAX_PIXELS = 1 << 28
MAX_MADE_PIXELS = 1 << 26
MAX_SAMPLE_BYTES = 1 << 30
MAX_FILE_BYTES = 1 << 30
MAX_CONFIG_BYTES = 1 << 20
MAX_LIST_BYTES = 4 << 30
MAX_AUDIO_SAMPLES = 1 << 28
MAX_BUCKET_WINDOW = 1 << 22
MAX_WEIGHTS = 1 << 26
