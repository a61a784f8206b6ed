"""The optional attributes and methods of a `Source`.

Each class here covers one topic, and `Source` inherits from all of them. The defaults suit a source
of plain arrays, so a format overrides only what applies to its data. The members that every source
needs are described in `base.py`.
"""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from batchwire._shared.carried_pass import CarriedPass
from batchwire._shared.corrections import Correction
from batchwire._shared.draws import Words
from batchwire._shared.fields import Schema
from batchwire_server.decoders.tokenizer import Tokenizer
from batchwire_server.fields.evidence import Evidence
from batchwire_server.runtime.arrays import Indices, Samples, fingerprint
from batchwire_server.runtime.user_code.code_versions import Code
from batchwire_server.sources.columns.scalars import Mask, Scalars
from batchwire_server.sources.selection.pick import Pick
from batchwire_server.state import BlobCache, State
from batchwire_server.storage.file_table import FileTable
from batchwire_server.storage.stored_file import ByteRange, StoredFile

if TYPE_CHECKING:
    from batchwire_server.sources.base import Source

Stored = FileTable | StoredFile | ByteRange
"""Stored data that a source reads, which is many files, one file, or a part of one file."""
EarlierOrder = Callable[["Source", Words], Indices]
"""Gives the indices that a job would have read from a packed source at some positions."""


class RowFiles(NamedTuple):
    """The files of a source whose samples are rows, in an order that may be that of time."""

    starts: Indices
    """The index of each file's first row."""
    place: str
    stamp: str
    """The files' addresses and their version, for the cache keys of what is found in them."""
    state: State

    @classmethod
    def of(cls, files: Sequence[StoredFile], starts: Indices, state: State) -> "RowFiles":
        """Describe these files. `starts` may end with the number of all rows."""
        addresses, stamps = [each.address for each in files], [each.stamp for each in files]
        return cls(starts, fingerprint(addresses), fingerprint(stamps), state)


def without_shard_count(key: str) -> str:
    """Remove the `-of-00008` from a shard's name, which changes when shards are added."""
    return re.sub(r"-of-\d+", "", key)


class FieldFacts:
    """What transforms and trainers need to know about the fields, beyond dtypes and shapes."""

    schema: Schema
    evidence: Evidence | None = None
    """The probed values from which the schema was inferred. None if the format knows its schema.

    It is kept so that the schema can be inferred again with a trainer's `kinds`.
    """
    stored_names: Sequence[str] = ()
    """The names of all fields in the data, if `schema` may omit some of them."""
    on_request: Sequence[str] = ()
    """The fields that a job receives only if it asks for them by name."""
    unservable: Mapping[str, str] = {}
    """The fields that cannot be served, each with the reason. A job that needs one is refused."""
    notes: Mapping[str, str] = {}
    """Warnings by field name. Each is sent to the trainers whose jobs read that field."""
    remark: str = ""
    """A warning for every trainer that reads the split, such as that samples are left out."""
    class_ids: Sequence[int] = ()
    """The id that the data stores for each class, if it has its own numbering, as COCO does."""
    other_classes: Mapping[str, Sequence[str]] = {}
    """The class names of any further label fields, by field. `classes` covers the main one."""
    bgr = False
    """True if the channels of colour images are in the order blue, green, red."""
    mean: NDArray[np.float32] | None = None
    """The mean image that the configuration names, with the shape (H, W, C)."""
    mask_fill = 0
    """The label for the pixels that a transform adds to a mask, for example by padding."""
    flip_pairs: Sequence[tuple[int, int]] | None = None
    """The pairs of key points that swap places in a mirror image, such as the left and right eye.

    None means that the pairs are unknown, and then key points are never mirrored.
    """
    sample_rate = 0
    """The sample rate of the recordings, in Hz. 0 if there are none, or if their rates differ."""
    encoded_recordings: Sequence[str] = ()
    """The fields that hold the undecoded bytes of an audio file. `Resample` decodes them."""
    characters: Mapping[str, int] = {}
    """How often each character occurs in the transcripts."""
    tokenizer: str = ""
    """A digest that identifies what the token ids mean. Empty if that is unknown or irrelevant."""
    fills: Mapping[str, int] = {}
    """The value that PadToLongest pads each of these fields with, unless it is told another."""
    has_text_cells = False
    """True if the values were read from text, in which an empty cell is a missing value."""
    lengths: Indices | None = None
    """The length of each sample, for jobs that group samples of similar length."""

    def for_fields(self, named: Collection[str]) -> "Source":
        """Return this split as it appears to a job that asks for the `named` fields.

        The result lacks the `on_request` fields that are not named. `named` is empty for a job that
        takes the default fields.
        """
        if not (unasked := set(self.on_request) - set(named)):
            return cast("Source", self)
        narrowed = copy.copy(self)
        narrowed.schema = {n: field for n, field in self.schema.items() if n not in unasked}
        narrowed.unservable = {n: why for n, why in self.unservable.items() if n not in unasked}
        return cast("Source", narrowed)


class Provenance(ABC):
    """What identifies a source's data, for checkpoints, replicas and caches."""

    files: Sequence[Stored] = ()
    label_files: Sequence[Stored] = ()
    """Further files that the samples depend on, such as annotations.

    The content digest always covers these in full, however large the data is.
    """
    stamp = ""
    """A string that changes whenever the samples do. Only needed if the files do not show that."""
    undeclared_fingerprints: Sequence[str] = ()
    """The fingerprints that this split would have with fewer `kinds` entries in its configuration.

    The first is the one with no entries. Checkpoints that hold any of them still resume; see
    `compat.py`.
    """
    corrections: Sequence[Correction] = ()
    """The ways in which an earlier release misread this split."""
    split_is_declared = False
    """True if the dataset's own metadata assigns these files to this split.

    The server then accepts a `train` split whose paths suggest another split.
    """
    found_keys: Mapping[str, Any] = {}
    """The configuration keys that the format inferred from the data. `inspect` prints them."""
    found_because = ""
    """The reason for `found_keys`, as a clause that `inspect` prints."""

    @property
    def stored_bytes(self) -> int:
        """The total size of `files`."""
        return sum(int(f.sizes.sum()) if isinstance(f, FileTable) else f.size for f in self.files)

    @abstractmethod
    def key(self, index: int) -> str:
        """Return the sample's name."""

    def lasting_key(self, index: int) -> str:
        """Return a form of the sample's key that survives moving or resharding the data.

        A subset by key hashes this, so that each sample stays in its subset as the dataset grows.
        """
        return without_shard_count(self.key(index))

    def column_digests(self) -> dict[str, str]:
        """Return a digest of each `on_request` column, since the fingerprint omits those."""
        return {}

    def outdates(self, earlier: "Source") -> bool:
        """Return True if the data changed in a way that the `earlier` source would not notice.

        After a reload, the server asks this of the new source. If it is True, the server ends the
        streams that still read the earlier one.
        """
        return False


class Reading(ABC):
    """How the engine may read a source, and which optimisations it may apply."""

    schema: Schema
    takes_options = False
    """True if a trainer's options change the samples.

    Such a source is allowed to have no samples under the default options.
    """
    one_at_a_time = False
    """True if `read` accepts only one index at a time, whichever fields are requested."""
    cacheable = False
    """True if samples are costly enough to decode that caching them is worthwhile.

    The source must then implement `locate` or `verify`, so that a changed file is noticed.
    """
    fetches_ranges = True
    """False if `locate` only ever names files, so that there is nothing to read ahead."""
    runs_user_code = False
    """True if reading runs user code. Only workers read such a source."""
    is_random = False
    """True if reading may use the global random generators, which are then seeded per sample."""
    takes_draws = False
    """True if a sample varies with its position in a job, as a random clip of a video does.

    The engine then passes the indices through `drawn`, and does not cache the samples.
    """
    is_packed = False
    """True if each sample is a row of tokens that is packed from several documents.

    A shuffled job passes the indices through `drawn`, with the same draw for a whole pass.
    """
    picks_itself = False
    """True if a sample is made of several documents or rows, to which `picked` applies a pick."""
    row_files: RowFiles | None = None
    """Set if the samples are rows, which a job's options may then turn into windows."""
    main_picture = ""
    """The image field that `read_encoded` may leave undecoded. Empty if there is none."""

    samples_at_hand = 0
    """If not 0, only so many samples at the start are cheap to read, and trials keep to those."""

    @abstractmethod
    def read(self, indices: Indices, fields: Collection[str]) -> Samples:
        """Read these fields of the samples at `indices`. See `Source.read`."""

    @abstractmethod
    def locate(self, index: int, fields: Collection[str]) -> Sequence[ByteRange]:
        """Return the byte ranges that hold these fields of one sample. See `Source.locate`."""

    def bulk_bytes(self, fields: Collection[str]) -> int | None:
        """Return roughly the size of these fields in one sample, if they are read in bulk.

        `read` must then accept many indices even if a field varies in shape, and return a list of
        arrays if they cannot be stacked. It must also be too quick for a cache to be of use. The
        default is None, which promises neither.
        """
        return None

    def without_fillers(self) -> "Source":
        """Return a source in which a missing value is not replaced, as the key `missing` asks."""
        return cast("Source", self)

    def indexed_scalars(self, name: str) -> Scalars | None:
        """Return a column such as `label` or `audio.duration`, if the index holds it.

        The default is None, which makes the server scan the samples when a job needs the column.
        """
        return None

    def read_scalars(self, indices: Indices, name: str) -> tuple[Any, Mask | None] | None:
        """Read a field of single values for many samples at once, even if some are missing.

        The result is the arguments for `ScalarsBuilder.add`. The default is None, which makes the
        server use `read`, one sample at a time wherever a value is missing.
        """
        return None

    def read_encoded(self, indices: Indices, fields: Collection[str]) -> Samples:
        """Like `read`, but `main_picture` may be a list of undecoded `Encoded` files.

        The kernel then decodes them. This method accepts any number of indices, provided that the
        other fields have fixed shapes.
        """
        return self.read(indices, fields)

    def drawn(self, indices: Indices, draws: NDArray[np.float64]) -> Indices:
        """Return the indices to read in place of `indices`, given a random draw in [0, 1) for each.

        A source encodes a draw by adding a multiple of its length to the index, and recovers it in
        `read`. So the index alone still determines the sample.
        """
        return indices

    def verify(self, index: int) -> None:
        """Raise OSError if the files behind a sample have changed since they were indexed."""
        for file in {each.file for each in self.locate(index, self.schema)}:
            file.check()

    @property
    def is_drafted(self) -> bool:
        """True if this source may decode JPEGs at a reduced scale. See `drafted`."""
        return False

    def drafted(self, side: int) -> "Source":
        """Return a source that may decode JPEGs at a reduced scale, which is faster.

        Both sides of an image stay at least `side` pixels long.
        """
        return cast("Source", self)

    def picked(self, pick: Pick) -> "Source":
        """Return a source whose samples are made of only what `pick` selects.

        This is called only if `picks_itself` is True. Raises `ValueError` if that leaves none.
        """
        return cast("Source", self)

    def continuing(self, rest: CarriedPass, order: EarlierOrder) -> "Source":
        """Return a packed source that also has the rest of a pass in rows of another length.

        Raises `ValueError` if those rows cannot be joined or cut into this source's.
        """
        raise ValueError("only packed rows can continue a pass of another sequence_length")

    def with_carried(self, indices: Indices, positions: Words) -> Indices:
        """Return the indices to read at these positions, of which a carried pass may take some."""
        return indices


class ReadContext:
    """Attributes that the catalog sets on a source after opening it. A format never sets these."""

    is_remote = False
    """True if samples are fetched from a bucket."""
    kept: BlobCache | None = None
    """The blob cache, which keeps fetched byte ranges on local disk. None if there is none."""
    seek_index: BlobCache | None = None
    """The cache in which the kernel saves the seek index of each JPEG. None if there is none."""
    tokenizers: Mapping[str, Tokenizer] = {}
    """The tokenizers that Tokenize may use, by name. A single one has the name ""."""
    code = Code()
    """The user code that `Custom` steps may call."""
    samples_at_hand: int

    @property
    def waits_for_samples(self) -> bool:
        """True if each sample takes a request of its own, so that many should be read at once."""
        return self.is_remote and not self.samples_at_hand
