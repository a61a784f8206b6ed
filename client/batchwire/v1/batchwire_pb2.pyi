from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_BOOL: _ClassVar[DType]
    DTYPE_UINT8: _ClassVar[DType]
    DTYPE_UINT16: _ClassVar[DType]
    DTYPE_UINT32: _ClassVar[DType]
    DTYPE_UINT64: _ClassVar[DType]
    DTYPE_INT8: _ClassVar[DType]
    DTYPE_INT16: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
    DTYPE_FLOAT16: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_FLOAT64: _ClassVar[DType]
    DTYPE_COMPLEX64: _ClassVar[DType]
    DTYPE_COMPLEX128: _ClassVar[DType]
    DTYPE_STR: _ClassVar[DType]
    DTYPE_OBJECT: _ClassVar[DType]

class FailureCode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_CODE_UNSPECIFIED: _ClassVar[FailureCode]
    FAILURE_CODE_BAD_SAMPLE: _ClassVar[FailureCode]
    FAILURE_CODE_STORAGE: _ClassVar[FailureCode]
    FAILURE_CODE_CHANGED: _ClassVar[FailureCode]
    FAILURE_CODE_UNEQUAL_SHAPES: _ClassVar[FailureCode]
    FAILURE_CODE_TOO_LARGE: _ClassVar[FailureCode]
    FAILURE_CODE_CODE: _ClassVar[FailureCode]
DTYPE_UNSPECIFIED: DType
DTYPE_BOOL: DType
DTYPE_UINT8: DType
DTYPE_UINT16: DType
DTYPE_UINT32: DType
DTYPE_UINT64: DType
DTYPE_INT8: DType
DTYPE_INT16: DType
DTYPE_INT32: DType
DTYPE_INT64: DType
DTYPE_FLOAT16: DType
DTYPE_FLOAT32: DType
DTYPE_FLOAT64: DType
DTYPE_COMPLEX64: DType
DTYPE_COMPLEX128: DType
DTYPE_STR: DType
DTYPE_OBJECT: DType
FAILURE_CODE_UNSPECIFIED: FailureCode
FAILURE_CODE_BAD_SAMPLE: FailureCode
FAILURE_CODE_STORAGE: FailureCode
FAILURE_CODE_CHANGED: FailureCode
FAILURE_CODE_UNEQUAL_SHAPES: FailureCode
FAILURE_CODE_TOO_LARGE: FailureCode
FAILURE_CODE_CODE: FailureCode

class ListDatasetsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListDatasetsResponse(_message.Message):
    __slots__ = ("datasets",)
    DATASETS_FIELD_NUMBER: _ClassVar[int]
    datasets: _containers.RepeatedCompositeFieldContainer[Dataset]
    def __init__(self, datasets: _Optional[_Iterable[_Union[Dataset, _Mapping]]] = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("name", "format", "splits", "problem")
    class SplitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SPLITS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    format: str
    splits: _containers.ScalarMap[str, int]
    problem: str
    def __init__(self, name: _Optional[str] = ..., format: _Optional[str] = ..., splits: _Optional[_Mapping[str, int]] = ..., problem: _Optional[str] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("dataset", "split", "options_json")
    DATASET_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_JSON_FIELD_NUMBER: _ClassVar[int]
    dataset: str
    split: str
    options_json: str
    def __init__(self, dataset: _Optional[str] = ..., split: _Optional[str] = ..., options_json: _Optional[str] = ...) -> None: ...

class DescribeDatasetRequest(_message.Message):
    __slots__ = ("selection", "functions", "limit", "subset", "fingerprint", "content_digest", "current_only", "position_subset", "column_digests", "pick", "kinds", "shuffle_blocks", "in_order")
    class ColumnDigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class KindsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    SUBSET_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CONTENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CURRENT_ONLY_FIELD_NUMBER: _ClassVar[int]
    POSITION_SUBSET_FIELD_NUMBER: _ClassVar[int]
    COLUMN_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    PICK_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    IN_ORDER_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    functions: _containers.RepeatedScalarFieldContainer[str]
    limit: int
    subset: KeySubset
    fingerprint: str
    content_digest: str
    current_only: bool
    position_subset: KeySubset
    column_digests: _containers.ScalarMap[str, str]
    pick: Pick
    kinds: _containers.ScalarMap[str, str]
    shuffle_blocks: bool
    in_order: bool
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., functions: _Optional[_Iterable[str]] = ..., limit: _Optional[int] = ..., subset: _Optional[_Union[KeySubset, _Mapping]] = ..., fingerprint: _Optional[str] = ..., content_digest: _Optional[str] = ..., current_only: bool = ..., position_subset: _Optional[_Union[KeySubset, _Mapping]] = ..., column_digests: _Optional[_Mapping[str, str]] = ..., pick: _Optional[_Union[Pick, _Mapping]] = ..., kinds: _Optional[_Mapping[str, str]] = ..., shuffle_blocks: bool = ..., in_order: bool = ...) -> None: ...

class DescribeDatasetResponse(_message.Message):
    __slots__ = ("split", "classes", "other_classes", "class_ids", "problem")
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    OTHER_CLASSES_FIELD_NUMBER: _ClassVar[int]
    CLASS_IDS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    split: Split
    classes: _containers.RepeatedScalarFieldContainer[str]
    other_classes: ClassNames
    class_ids: _containers.RepeatedScalarFieldContainer[int]
    problem: str
    def __init__(self, split: _Optional[_Union[Split, _Mapping]] = ..., classes: _Optional[_Iterable[str]] = ..., other_classes: _Optional[_Union[ClassNames, _Mapping]] = ..., class_ids: _Optional[_Iterable[int]] = ..., problem: _Optional[str] = ...) -> None: ...

class ClassNames(_message.Message):
    __slots__ = ("field", "names")
    FIELD_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    field: str
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, field: _Optional[str] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("name", "format", "samples", "fingerprint", "fields", "content_digest", "code_digest", "subset_samples", "packed", "dataset", "file_stamps", "reader_revision", "on_request", "column_digests", "protocol_version", "default_window")
    class ColumnDigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CODE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SUBSET_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    PACKED_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    FILE_STAMPS_FIELD_NUMBER: _ClassVar[int]
    READER_REVISION_FIELD_NUMBER: _ClassVar[int]
    ON_REQUEST_FIELD_NUMBER: _ClassVar[int]
    COLUMN_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_WINDOW_FIELD_NUMBER: _ClassVar[int]
    name: str
    format: str
    samples: int
    fingerprint: str
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    content_digest: str
    code_digest: str
    subset_samples: int
    packed: bool
    dataset: str
    file_stamps: str
    reader_revision: int
    on_request: _containers.RepeatedScalarFieldContainer[str]
    column_digests: _containers.ScalarMap[str, str]
    protocol_version: int
    default_window: int
    def __init__(self, name: _Optional[str] = ..., format: _Optional[str] = ..., samples: _Optional[int] = ..., fingerprint: _Optional[str] = ..., fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., content_digest: _Optional[str] = ..., code_digest: _Optional[str] = ..., subset_samples: _Optional[int] = ..., packed: bool = ..., dataset: _Optional[str] = ..., file_stamps: _Optional[str] = ..., reader_revision: _Optional[int] = ..., on_request: _Optional[_Iterable[str]] = ..., column_digests: _Optional[_Mapping[str, str]] = ..., protocol_version: _Optional[int] = ..., default_window: _Optional[int] = ...) -> None: ...

class ReadColumnResponse(_message.Message):
    __slots__ = ("file_stamps", "header", "data")
    FILE_STAMPS_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    file_stamps: str
    header: BatchHeader
    data: bytes
    def __init__(self, file_stamps: _Optional[str] = ..., header: _Optional[_Union[BatchHeader, _Mapping]] = ..., data: _Optional[bytes] = ...) -> None: ...

class CountBatchesResponse(_message.Message):
    __slots__ = ("batches",)
    class BatchesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    BATCHES_FIELD_NUMBER: _ClassVar[int]
    batches: _containers.ScalarMap[int, int]
    def __init__(self, batches: _Optional[_Mapping[int, int]] = ...) -> None: ...

class DigestFilesRequest(_message.Message):
    __slots__ = ("selection", "content_digest", "file_stamps", "ranges", "contents")
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    CONTENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    FILE_STAMPS_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    content_digest: str
    file_stamps: str
    ranges: _containers.RepeatedCompositeFieldContainer[FileRange]
    contents: bool
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., content_digest: _Optional[str] = ..., file_stamps: _Optional[str] = ..., ranges: _Optional[_Iterable[_Union[FileRange, _Mapping]]] = ..., contents: bool = ...) -> None: ...

class FileRange(_message.Message):
    __slots__ = ("start", "count")
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    start: int
    count: int
    def __init__(self, start: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class DigestFilesResponse(_message.Message):
    __slots__ = ("files", "digests", "names")
    FILES_FIELD_NUMBER: _ClassVar[int]
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    files: int
    digests: _containers.RepeatedScalarFieldContainer[str]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, files: _Optional[int] = ..., digests: _Optional[_Iterable[str]] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class Field(_message.Message):
    __slots__ = ("name", "kind", "dtype", "shape", "range", "channels_first", "widens", "shifted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIRST_FIELD_NUMBER: _ClassVar[int]
    WIDENS_FIELD_NUMBER: _ClassVar[int]
    SHIFTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    range: _containers.RepeatedScalarFieldContainer[float]
    channels_first: bool
    widens: bool
    shifted: bool
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., range: _Optional[_Iterable[float]] = ..., channels_first: bool = ..., widens: bool = ..., shifted: bool = ...) -> None: ...

class StreamBatchesRequest(_message.Message):
    __slots__ = ("job", "batch", "more_weights", "waiting", "more_indices", "gave_up_on", "has_mapped", "was_intact", "lane", "machine")
    JOB_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    MORE_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    MORE_INDICES_FIELD_NUMBER: _ClassVar[int]
    GAVE_UP_ON_FIELD_NUMBER: _ClassVar[int]
    HAS_MAPPED_FIELD_NUMBER: _ClassVar[int]
    WAS_INTACT_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    job: Job
    batch: BatchRequest
    more_weights: bytes
    waiting: Waiting
    more_indices: bytes
    gave_up_on: BatchRequest
    has_mapped: bool
    was_intact: bool
    lane: Lane
    machine: str
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., batch: _Optional[_Union[BatchRequest, _Mapping]] = ..., more_weights: _Optional[bytes] = ..., waiting: _Optional[_Union[Waiting, _Mapping]] = ..., more_indices: _Optional[bytes] = ..., gave_up_on: _Optional[_Union[BatchRequest, _Mapping]] = ..., has_mapped: bool = ..., was_intact: bool = ..., lane: _Optional[_Union[Lane, _Mapping]] = ..., machine: _Optional[str] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ("socket_name", "ticket", "generation_offset")
    SOCKET_NAME_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    GENERATION_OFFSET_FIELD_NUMBER: _ClassVar[int]
    socket_name: bytes
    ticket: bytes
    generation_offset: int
    def __init__(self, socket_name: _Optional[bytes] = ..., ticket: _Optional[bytes] = ..., generation_offset: _Optional[int] = ...) -> None: ...

class Lane(_message.Message):
    __slots__ = ("trainer_id", "redials", "is_extra")
    TRAINER_ID_FIELD_NUMBER: _ClassVar[int]
    REDIALS_FIELD_NUMBER: _ClassVar[int]
    IS_EXTRA_FIELD_NUMBER: _ClassVar[int]
    trainer_id: int
    redials: int
    is_extra: bool
    def __init__(self, trainer_id: _Optional[int] = ..., redials: _Optional[int] = ..., is_extra: bool = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ("elapsed_seconds", "waited_seconds", "tail_seconds", "cpu_seconds", "queued_seconds", "outage_seconds", "is_resting", "shares_machine")
    ELAPSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TAIL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OUTAGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_RESTING_FIELD_NUMBER: _ClassVar[int]
    SHARES_MACHINE_FIELD_NUMBER: _ClassVar[int]
    elapsed_seconds: float
    waited_seconds: float
    tail_seconds: float
    cpu_seconds: float
    queued_seconds: float
    outage_seconds: float
    is_resting: bool
    shares_machine: bool
    def __init__(self, elapsed_seconds: _Optional[float] = ..., waited_seconds: _Optional[float] = ..., tail_seconds: _Optional[float] = ..., cpu_seconds: _Optional[float] = ..., queued_seconds: _Optional[float] = ..., outage_seconds: _Optional[float] = ..., is_resting: bool = ..., shares_machine: bool = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("selection", "transforms", "fields", "ragged", "shuffle", "seed", "limit", "fingerprint", "mark_real", "client_runs_tail", "buckets", "replace_bad", "trainer", "subset", "weights", "repeats", "draft", "rank", "kinds", "content_digest", "code_digest", "key_subset", "position_subset", "mix", "program", "world_size", "indices", "column_digests", "pick", "batching", "carried", "shuffle_blocks", "shuffle_window")
    class KindsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ColumnDigestsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SELECTION_FIELD_NUMBER: _ClassVar[int]
    TRANSFORMS_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    RAGGED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MARK_REAL_FIELD_NUMBER: _ClassVar[int]
    CLIENT_RUNS_TAIL_FIELD_NUMBER: _ClassVar[int]
    BUCKETS_FIELD_NUMBER: _ClassVar[int]
    REPLACE_BAD_FIELD_NUMBER: _ClassVar[int]
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    SUBSET_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CODE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    KEY_SUBSET_FIELD_NUMBER: _ClassVar[int]
    POSITION_SUBSET_FIELD_NUMBER: _ClassVar[int]
    MIX_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    COLUMN_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    PICK_FIELD_NUMBER: _ClassVar[int]
    BATCHING_FIELD_NUMBER: _ClassVar[int]
    CARRIED_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHUFFLE_WINDOW_FIELD_NUMBER: _ClassVar[int]
    selection: Selection
    transforms: _containers.RepeatedCompositeFieldContainer[Transform]
    fields: _containers.RepeatedScalarFieldContainer[str]
    ragged: _containers.RepeatedScalarFieldContainer[str]
    shuffle: bool
    seed: int
    limit: int
    fingerprint: str
    mark_real: bool
    client_runs_tail: bool
    buckets: Buckets
    replace_bad: bool
    trainer: str
    subset: Subset
    weights: Weights
    repeats: int
    draft: bool
    rank: int
    kinds: _containers.ScalarMap[str, str]
    content_digest: str
    code_digest: str
    key_subset: KeySubset
    position_subset: KeySubset
    mix: Mix
    program: str
    world_size: int
    indices: Indices
    column_digests: _containers.ScalarMap[str, str]
    pick: Pick
    batching: Batching
    carried: CarriedPass
    shuffle_blocks: bool
    shuffle_window: int
    def __init__(self, selection: _Optional[_Union[Selection, _Mapping]] = ..., transforms: _Optional[_Iterable[_Union[Transform, _Mapping]]] = ..., fields: _Optional[_Iterable[str]] = ..., ragged: _Optional[_Iterable[str]] = ..., shuffle: bool = ..., seed: _Optional[int] = ..., limit: _Optional[int] = ..., fingerprint: _Optional[str] = ..., mark_real: bool = ..., client_runs_tail: bool = ..., buckets: _Optional[_Union[Buckets, _Mapping]] = ..., replace_bad: bool = ..., trainer: _Optional[str] = ..., subset: _Optional[_Union[Subset, _Mapping]] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., repeats: _Optional[int] = ..., draft: bool = ..., rank: _Optional[int] = ..., kinds: _Optional[_Mapping[str, str]] = ..., content_digest: _Optional[str] = ..., code_digest: _Optional[str] = ..., key_subset: _Optional[_Union[KeySubset, _Mapping]] = ..., position_subset: _Optional[_Union[KeySubset, _Mapping]] = ..., mix: _Optional[_Union[Mix, _Mapping]] = ..., program: _Optional[str] = ..., world_size: _Optional[int] = ..., indices: _Optional[_Union[Indices, _Mapping]] = ..., column_digests: _Optional[_Mapping[str, str]] = ..., pick: _Optional[_Union[Pick, _Mapping]] = ..., batching: _Optional[_Union[Batching, _Mapping]] = ..., carried: _Optional[_Union[CarriedPass, _Mapping]] = ..., shuffle_blocks: bool = ..., shuffle_window: _Optional[int] = ...) -> None: ...

class CarriedPass(_message.Message):
    __slots__ = ("row_length", "pass_rows", "position", "offset", "start")
    ROW_LENGTH_FIELD_NUMBER: _ClassVar[int]
    PASS_ROWS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    row_length: int
    pass_rows: int
    position: int
    offset: int
    start: int
    def __init__(self, row_length: _Optional[int] = ..., pass_rows: _Optional[int] = ..., position: _Optional[int] = ..., offset: _Optional[int] = ..., start: _Optional[int] = ...) -> None: ...

class Pick(_message.Message):
    __slots__ = ("where", "bounds", "seed", "by_key", "by_column", "stratify", "skips_bad")
    WHERE_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    BY_KEY_FIELD_NUMBER: _ClassVar[int]
    BY_COLUMN_FIELD_NUMBER: _ClassVar[int]
    STRATIFY_FIELD_NUMBER: _ClassVar[int]
    SKIPS_BAD_FIELD_NUMBER: _ClassVar[int]
    where: str
    bounds: _containers.RepeatedScalarFieldContainer[float]
    seed: int
    by_key: bool
    by_column: str
    stratify: str
    skips_bad: bool
    def __init__(self, where: _Optional[str] = ..., bounds: _Optional[_Iterable[float]] = ..., seed: _Optional[int] = ..., by_key: bool = ..., by_column: _Optional[str] = ..., stratify: _Optional[str] = ..., skips_bad: bool = ...) -> None: ...

class Batching(_message.Message):
    __slots__ = ("batch_size", "budget", "shapes", "same_value", "per_class")
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    SAME_VALUE_FIELD_NUMBER: _ClassVar[int]
    PER_CLASS_FIELD_NUMBER: _ClassVar[int]
    batch_size: int
    budget: Budget
    shapes: Shapes
    same_value: str
    per_class: PerClass
    def __init__(self, batch_size: _Optional[int] = ..., budget: _Optional[_Union[Budget, _Mapping]] = ..., shapes: _Optional[_Union[Shapes, _Mapping]] = ..., same_value: _Optional[str] = ..., per_class: _Optional[_Union[PerClass, _Mapping]] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("seconds", "tokens", "field")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    tokens: int
    field: str
    def __init__(self, seconds: _Optional[float] = ..., tokens: _Optional[int] = ..., field: _Optional[str] = ...) -> None: ...

class Shapes(_message.Message):
    __slots__ = ("heights", "widths")
    HEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    heights: _containers.RepeatedScalarFieldContainer[int]
    widths: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, heights: _Optional[_Iterable[int]] = ..., widths: _Optional[_Iterable[int]] = ...) -> None: ...

class PerClass(_message.Message):
    __slots__ = ("samples", "column")
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    samples: int
    column: str
    def __init__(self, samples: _Optional[int] = ..., column: _Optional[str] = ...) -> None: ...

class Indices(_message.Message):
    __slots__ = ("values", "count")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    count: int
    def __init__(self, values: _Optional[bytes] = ..., count: _Optional[int] = ...) -> None: ...

class Mix(_message.Message):
    __slots__ = ("members", "origin", "changes")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[MixMember]
    origin: int
    changes: _containers.RepeatedCompositeFieldContainer[ShareChange]
    def __init__(self, members: _Optional[_Iterable[_Union[MixMember, _Mapping]]] = ..., origin: _Optional[int] = ..., changes: _Optional[_Iterable[_Union[ShareChange, _Mapping]]] = ...) -> None: ...

class ShareChange(_message.Message):
    __slots__ = ("position", "quotas")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    position: int
    quotas: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, position: _Optional[int] = ..., quotas: _Optional[_Iterable[int]] = ...) -> None: ...

class MixMember(_message.Message):
    __slots__ = ("job", "quota", "start")
    JOB_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    job: Job
    quota: int
    start: int
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., quota: _Optional[int] = ..., start: _Optional[int] = ...) -> None: ...

class KeySubset(_message.Message):
    __slots__ = ("low", "high", "seed")
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    low: float
    high: float
    seed: int
    def __init__(self, low: _Optional[float] = ..., high: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class Subset(_message.Message):
    __slots__ = ("start", "count", "seed")
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    start: int
    count: int
    seed: int
    def __init__(self, start: _Optional[int] = ..., count: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("balanced", "by_label", "by_sample", "sample_count", "column")
    class ByLabelEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    BALANCED_FIELD_NUMBER: _ClassVar[int]
    BY_LABEL_FIELD_NUMBER: _ClassVar[int]
    BY_SAMPLE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_COUNT_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    balanced: bool
    by_label: _containers.ScalarMap[int, float]
    by_sample: bytes
    sample_count: int
    column: str
    def __init__(self, balanced: bool = ..., by_label: _Optional[_Mapping[int, float]] = ..., by_sample: _Optional[bytes] = ..., sample_count: _Optional[int] = ..., column: _Optional[str] = ...) -> None: ...

class Buckets(_message.Message):
    __slots__ = ("window", "block", "across_passes", "field", "stripe")
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    ACROSS_PASSES_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    STRIPE_FIELD_NUMBER: _ClassVar[int]
    window: int
    block: int
    across_passes: bool
    field: str
    stripe: int
    def __init__(self, window: _Optional[int] = ..., block: _Optional[int] = ..., across_passes: bool = ..., field: _Optional[str] = ..., stripe: _Optional[int] = ...) -> None: ...

class Transform(_message.Message):
    __slots__ = ("name", "arguments_json")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_JSON_FIELD_NUMBER: _ClassVar[int]
    name: str
    arguments_json: str
    def __init__(self, name: _Optional[str] = ..., arguments_json: _Optional[str] = ...) -> None: ...

class BatchRequest(_message.Message):
    __slots__ = ("start", "count", "filler", "repeat", "stride")
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    FILLER_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    start: int
    count: int
    filler: int
    repeat: int
    stride: int
    def __init__(self, start: _Optional[int] = ..., count: _Optional[int] = ..., filler: _Optional[int] = ..., repeat: _Optional[int] = ..., stride: _Optional[int] = ...) -> None: ...

class StreamBatchesResponse(_message.Message):
    __slots__ = ("opened", "header", "failure", "data", "dial_again")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIAL_AGAIN_FIELD_NUMBER: _ClassVar[int]
    opened: Opened
    header: BatchHeader
    failure: Failure
    data: bytes
    dial_again: bool
    def __init__(self, opened: _Optional[_Union[Opened, _Mapping]] = ..., header: _Optional[_Union[BatchHeader, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., data: _Optional[bytes] = ..., dial_again: bool = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("fields", "tail", "server_version", "notes", "statistics_digest", "content_digest", "code_digest", "kinds_digest", "serving_processes", "serving_process", "file_stamps", "reader_revision", "corrections", "machine", "protocol_version", "max_group_samples", "shared_memory")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    TAIL_FIELD_NUMBER: _ClassVar[int]
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CONTENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CODE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    KINDS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SERVING_PROCESSES_FIELD_NUMBER: _ClassVar[int]
    SERVING_PROCESS_FIELD_NUMBER: _ClassVar[int]
    FILE_STAMPS_FIELD_NUMBER: _ClassVar[int]
    READER_REVISION_FIELD_NUMBER: _ClassVar[int]
    CORRECTIONS_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    MAX_GROUP_SAMPLES_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    tail: _containers.RepeatedCompositeFieldContainer[Transform]
    server_version: str
    notes: _containers.RepeatedScalarFieldContainer[str]
    statistics_digest: str
    content_digest: str
    code_digest: str
    kinds_digest: str
    serving_processes: int
    serving_process: int
    file_stamps: _containers.RepeatedScalarFieldContainer[str]
    reader_revision: int
    corrections: _containers.RepeatedCompositeFieldContainer[Correction]
    machine: str
    protocol_version: int
    max_group_samples: int
    shared_memory: SharedMemory
    def __init__(self, fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., tail: _Optional[_Iterable[_Union[Transform, _Mapping]]] = ..., server_version: _Optional[str] = ..., notes: _Optional[_Iterable[str]] = ..., statistics_digest: _Optional[str] = ..., content_digest: _Optional[str] = ..., code_digest: _Optional[str] = ..., kinds_digest: _Optional[str] = ..., serving_processes: _Optional[int] = ..., serving_process: _Optional[int] = ..., file_stamps: _Optional[_Iterable[str]] = ..., reader_revision: _Optional[int] = ..., corrections: _Optional[_Iterable[_Union[Correction, _Mapping]]] = ..., machine: _Optional[str] = ..., protocol_version: _Optional[int] = ..., max_group_samples: _Optional[int] = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ...) -> None: ...

class Correction(_message.Message):
    __slots__ = ("revision", "description")
    REVISION_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    revision: int
    description: str
    def __init__(self, revision: _Optional[int] = ..., description: _Optional[str] = ...) -> None: ...

class BatchHeader(_message.Message):
    __slots__ = ("start", "count", "tensors", "replaced", "replaced_causes", "stages", "starved_seconds", "cached", "blocked_seconds", "serving_busy", "serving_queued", "paused_seconds", "repeat", "generation")
    START_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    REPLACED_FIELD_NUMBER: _ClassVar[int]
    REPLACED_CAUSES_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    STARVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    BLOCKED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SERVING_BUSY_FIELD_NUMBER: _ClassVar[int]
    SERVING_QUEUED_FIELD_NUMBER: _ClassVar[int]
    PAUSED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPEAT_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    start: int
    count: int
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    replaced: int
    replaced_causes: _containers.RepeatedScalarFieldContainer[str]
    stages: _containers.RepeatedCompositeFieldContainer[StageTime]
    starved_seconds: float
    cached: int
    blocked_seconds: float
    serving_busy: float
    serving_queued: float
    paused_seconds: float
    repeat: int
    generation: int
    def __init__(self, start: _Optional[int] = ..., count: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., replaced: _Optional[int] = ..., replaced_causes: _Optional[_Iterable[str]] = ..., stages: _Optional[_Iterable[_Union[StageTime, _Mapping]]] = ..., starved_seconds: _Optional[float] = ..., cached: _Optional[int] = ..., blocked_seconds: _Optional[float] = ..., serving_busy: _Optional[float] = ..., serving_queued: _Optional[float] = ..., paused_seconds: _Optional[float] = ..., repeat: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...

class StageTime(_message.Message):
    __slots__ = ("name", "wall_seconds", "cpu_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CPU_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    wall_seconds: float
    cpu_seconds: float
    def __init__(self, name: _Optional[str] = ..., wall_seconds: _Optional[float] = ..., cpu_seconds: _Optional[float] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "ragged", "byte_count", "places", "by_batch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    RAGGED_FIELD_NUMBER: _ClassVar[int]
    BYTE_COUNT_FIELD_NUMBER: _ClassVar[int]
    PLACES_FIELD_NUMBER: _ClassVar[int]
    BY_BATCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    ragged: bool
    byte_count: int
    places: _containers.RepeatedScalarFieldContainer[int]
    by_batch: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., ragged: bool = ..., byte_count: _Optional[int] = ..., places: _Optional[_Iterable[int]] = ..., by_batch: bool = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("message", "traceback", "code", "key")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    message: str
    traceback: str
    code: FailureCode
    key: str
    def __init__(self, message: _Optional[str] = ..., traceback: _Optional[str] = ..., code: _Optional[_Union[FailureCode, str]] = ..., key: _Optional[str] = ...) -> None: ...

class PreviewRequest(_message.Message):
    __slots__ = ("job", "batch", "jpeg")
    JOB_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    JPEG_FIELD_NUMBER: _ClassVar[int]
    job: Job
    batch: BatchRequest
    jpeg: bool
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., batch: _Optional[_Union[BatchRequest, _Mapping]] = ..., jpeg: bool = ...) -> None: ...

class PreviewResponse(_message.Message):
    __slots__ = ("picture",)
    PICTURE_FIELD_NUMBER: _ClassVar[int]
    picture: bytes
    def __init__(self, picture: _Optional[bytes] = ...) -> None: ...

class LaunchMember(_message.Message):
    __slots__ = ("launch", "seat", "process", "age_seconds")
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    SEAT_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    launch: str
    seat: str
    process: str
    age_seconds: float
    def __init__(self, launch: _Optional[str] = ..., seat: _Optional[str] = ..., process: _Optional[str] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class ProposeInLaunchRequest(_message.Message):
    __slots__ = ("member", "values")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    member: LaunchMember
    values: _containers.ScalarMap[str, str]
    def __init__(self, member: _Optional[_Union[LaunchMember, _Mapping]] = ..., values: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ProposeInLaunchResponse(_message.Message):
    __slots__ = ("values",)
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.ScalarMap[str, str]
    def __init__(self, values: _Optional[_Mapping[str, str]] = ...) -> None: ...

class StayInLaunchRequest(_message.Message):
    __slots__ = ("member",)
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    member: LaunchMember
    def __init__(self, member: _Optional[_Union[LaunchMember, _Mapping]] = ...) -> None: ...

class StayInLaunchResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatsResponse(_message.Message):
    __slots__ = ("server_version", "uptime_seconds", "workers", "streams_open", "streams_total", "samples_computed", "batches_sent", "batches_failed", "bytes_sent", "buffer_bytes", "buffer_budget_bytes", "samples_replaced", "worker_restarts", "samples_sent", "stages", "samples_cached", "cache_bytes", "disk_cache_bytes", "streams_by_process", "ranks_registered")
    SERVER_VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_OPEN_FIELD_NUMBER: _ClassVar[int]
    STREAMS_TOTAL_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_COMPUTED_FIELD_NUMBER: _ClassVar[int]
    BATCHES_SENT_FIELD_NUMBER: _ClassVar[int]
    BATCHES_FAILED_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    BUFFER_BYTES_FIELD_NUMBER: _ClassVar[int]
    BUFFER_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_REPLACED_FIELD_NUMBER: _ClassVar[int]
    WORKER_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_SENT_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_CACHED_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STREAMS_BY_PROCESS_FIELD_NUMBER: _ClassVar[int]
    RANKS_REGISTERED_FIELD_NUMBER: _ClassVar[int]
    server_version: str
    uptime_seconds: float
    workers: int
    streams_open: int
    streams_total: int
    samples_computed: int
    batches_sent: int
    batches_failed: int
    bytes_sent: int
    buffer_bytes: int
    buffer_budget_bytes: int
    samples_replaced: int
    worker_restarts: int
    samples_sent: int
    stages: _containers.RepeatedCompositeFieldContainer[StageTime]
    samples_cached: int
    cache_bytes: int
    disk_cache_bytes: int
    streams_by_process: _containers.RepeatedScalarFieldContainer[int]
    ranks_registered: int
    def __init__(self, server_version: _Optional[str] = ..., uptime_seconds: _Optional[float] = ..., workers: _Optional[int] = ..., streams_open: _Optional[int] = ..., streams_total: _Optional[int] = ..., samples_computed: _Optional[int] = ..., batches_sent: _Optional[int] = ..., batches_failed: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., buffer_bytes: _Optional[int] = ..., buffer_budget_bytes: _Optional[int] = ..., samples_replaced: _Optional[int] = ..., worker_restarts: _Optional[int] = ..., samples_sent: _Optional[int] = ..., stages: _Optional[_Iterable[_Union[StageTime, _Mapping]]] = ..., samples_cached: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., disk_cache_bytes: _Optional[int] = ..., streams_by_process: _Optional[_Iterable[int]] = ..., ranks_registered: _Optional[int] = ...) -> None: ...
