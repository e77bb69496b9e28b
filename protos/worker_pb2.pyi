from moesaic.protos import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EncodeRequest(_message.Message):
    __slots__ = ("image", "cache_owner")
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    CACHE_OWNER_FIELD_NUMBER: _ClassVar[int]
    image: PromptImage
    cache_owner: str
    def __init__(self, image: _Optional[_Union[PromptImage, _Mapping]] = ..., cache_owner: _Optional[str] = ...) -> None: ...

class RowBytes(_message.Message):
    __slots__ = ("data", "is_at_work")
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_AT_WORK_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    is_at_work: bool
    def __init__(self, data: _Optional[bytes] = ..., is_at_work: bool = ...) -> None: ...

class PromptImage(_message.Message):
    __slots__ = ("data", "digest", "run_starts", "run_tokens", "columns")
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    RUN_STARTS_FIELD_NUMBER: _ClassVar[int]
    RUN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    digest: bytes
    run_starts: _containers.RepeatedScalarFieldContainer[int]
    run_tokens: int
    columns: int
    def __init__(self, data: _Optional[bytes] = ..., digest: _Optional[bytes] = ..., run_starts: _Optional[_Iterable[int]] = ..., run_tokens: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class OfferRequest(_message.Message):
    __slots__ = ("namespace", "keys", "usable", "shared")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    USABLE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    usable: int
    shared: int
    def __init__(self, namespace: _Optional[bytes] = ..., keys: _Optional[_Iterable[bytes]] = ..., usable: _Optional[int] = ..., shared: _Optional[int] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("namespace", "items")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    items: _containers.RepeatedCompositeFieldContainer[CacheItem]
    def __init__(self, namespace: _Optional[bytes] = ..., items: _Optional[_Iterable[_Union[CacheItem, _Mapping]]] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("namespace", "job", "usable", "shared")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    USABLE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    job: Job
    usable: int
    shared: int
    def __init__(self, namespace: _Optional[bytes] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., usable: _Optional[int] = ..., shared: _Optional[int] = ...) -> None: ...

class CacheItem(_message.Message):
    __slots__ = ("pool", "key")
    POOL_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    pool: int
    key: bytes
    def __init__(self, pool: _Optional[int] = ..., key: _Optional[bytes] = ...) -> None: ...

class ItemBytes(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Command(_message.Message):
    __slots__ = ("start", "cancel", "steps_read", "vocabulary", "trace_steps", "receipt", "ping_s")
    START_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    STEPS_READ_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    TRACE_STEPS_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    PING_S_FIELD_NUMBER: _ClassVar[int]
    start: Job
    cancel: Cancel
    steps_read: int
    vocabulary: Vocabulary
    trace_steps: int
    receipt: Empty
    ping_s: float
    def __init__(self, start: _Optional[_Union[Job, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., steps_read: _Optional[int] = ..., vocabulary: _Optional[_Union[Vocabulary, _Mapping]] = ..., trace_steps: _Optional[int] = ..., receipt: _Optional[_Union[Empty, _Mapping]] = ..., ping_s: _Optional[float] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("job_ids",)
    JOB_IDS_FIELD_NUMBER: _ClassVar[int]
    job_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, job_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "prompt", "sampling", "choice", "grammar", "request_id", "tenant", "share", "handicap_s", "resumption", "siblings", "has_last_grammar", "skips_prompt_logprobs", "cache_salt", "rules", "wants_routed_experts", "cached_at", "split", "prefill", "images")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    HANDICAP_S_FIELD_NUMBER: _ClassVar[int]
    RESUMPTION_FIELD_NUMBER: _ClassVar[int]
    SIBLINGS_FIELD_NUMBER: _ClassVar[int]
    HAS_LAST_GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    SKIPS_PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    WANTS_ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    CACHED_AT_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    PREFILL_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt: _containers.RepeatedScalarFieldContainer[int]
    sampling: _inference_pb2.Sampling
    choice: int
    grammar: str
    request_id: str
    tenant: str
    share: float
    handicap_s: float
    resumption: Resumption
    siblings: _containers.RepeatedCompositeFieldContainer[Job]
    has_last_grammar: bool
    skips_prompt_logprobs: bool
    cache_salt: str
    rules: TokenRules
    wants_routed_experts: bool
    cached_at: _containers.RepeatedScalarFieldContainer[str]
    split: Split
    prefill: PrefillOrder
    images: _containers.RepeatedCompositeFieldContainer[PromptImage]
    def __init__(self, id: _Optional[int] = ..., prompt: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[_inference_pb2.Sampling, _Mapping]] = ..., choice: _Optional[int] = ..., grammar: _Optional[str] = ..., request_id: _Optional[str] = ..., tenant: _Optional[str] = ..., share: _Optional[float] = ..., handicap_s: _Optional[float] = ..., resumption: _Optional[_Union[Resumption, _Mapping]] = ..., siblings: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., has_last_grammar: bool = ..., skips_prompt_logprobs: bool = ..., cache_salt: _Optional[str] = ..., rules: _Optional[_Union[TokenRules, _Mapping]] = ..., wants_routed_experts: bool = ..., cached_at: _Optional[_Iterable[str]] = ..., split: _Optional[_Union[Split, _Mapping]] = ..., prefill: _Optional[_Union[PrefillOrder, _Mapping]] = ..., images: _Optional[_Iterable[_Union[PromptImage, _Mapping]]] = ...) -> None: ...

class Split(_message.Message):
    __slots__ = ("helpers", "by_tokens", "by_heads")
    HELPERS_FIELD_NUMBER: _ClassVar[int]
    BY_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BY_HEADS_FIELD_NUMBER: _ClassVar[int]
    helpers: _containers.RepeatedScalarFieldContainer[str]
    by_tokens: int
    by_heads: int
    def __init__(self, helpers: _Optional[_Iterable[str]] = ..., by_tokens: _Optional[int] = ..., by_heads: _Optional[int] = ...) -> None: ...

class PrefillOrder(_message.Message):
    __slots__ = ("address", "split")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    address: str
    split: Split
    def __init__(self, address: _Optional[str] = ..., split: _Optional[_Union[Split, _Mapping]] = ...) -> None: ...

class TokenRules(_message.Message):
    __slots__ = ("vocab_size", "bad_words", "thoughts_start", "thoughts_end", "thoughts_end_marker")
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    THOUGHTS_START_FIELD_NUMBER: _ClassVar[int]
    THOUGHTS_END_FIELD_NUMBER: _ClassVar[int]
    THOUGHTS_END_MARKER_FIELD_NUMBER: _ClassVar[int]
    vocab_size: int
    bad_words: _containers.RepeatedCompositeFieldContainer[_inference_pb2.Tokens]
    thoughts_start: _containers.RepeatedScalarFieldContainer[int]
    thoughts_end: _containers.RepeatedScalarFieldContainer[int]
    thoughts_end_marker: int
    def __init__(self, vocab_size: _Optional[int] = ..., bad_words: _Optional[_Iterable[_Union[_inference_pb2.Tokens, _Mapping]]] = ..., thoughts_start: _Optional[_Iterable[int]] = ..., thoughts_end: _Optional[_Iterable[int]] = ..., thoughts_end_marker: _Optional[int] = ...) -> None: ...

class Resumption(_message.Message):
    __slots__ = ("output", "scored", "is_suspect", "routed")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SCORED_FIELD_NUMBER: _ClassVar[int]
    IS_SUSPECT_FIELD_NUMBER: _ClassVar[int]
    ROUTED_FIELD_NUMBER: _ClassVar[int]
    output: _containers.RepeatedScalarFieldContainer[int]
    scored: int
    is_suspect: bool
    routed: int
    def __init__(self, output: _Optional[_Iterable[int]] = ..., scored: _Optional[int] = ..., is_suspect: bool = ..., routed: _Optional[int] = ...) -> None: ...

class ResumeToken(_message.Message):
    __slots__ = ("version", "deployment", "system_fingerprint", "seed", "max_tokens", "time", "id_seed", "digest", "workers")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DEPLOYMENT_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    ID_SEED_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    version: int
    deployment: str
    system_fingerprint: str
    seed: int
    max_tokens: int
    time: str
    id_seed: str
    digest: bytes
    workers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, version: _Optional[int] = ..., deployment: _Optional[str] = ..., system_fingerprint: _Optional[str] = ..., seed: _Optional[int] = ..., max_tokens: _Optional[int] = ..., time: _Optional[str] = ..., id_seed: _Optional[str] = ..., digest: _Optional[bytes] = ..., workers: _Optional[_Iterable[str]] = ...) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("tokenizer_json", "size", "eos_ids")
    TOKENIZER_JSON_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_IDS_FIELD_NUMBER: _ClassVar[int]
    tokenizer_json: str
    size: int
    eos_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokenizer_json: _Optional[str] = ..., size: _Optional[int] = ..., eos_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("progress", "load", "step", "failure", "spans", "is_lasting", "stranded", "dead_experts", "at_work", "sibling_port", "echo_s")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    IS_LASTING_FIELD_NUMBER: _ClassVar[int]
    STRANDED_FIELD_NUMBER: _ClassVar[int]
    DEAD_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    AT_WORK_FIELD_NUMBER: _ClassVar[int]
    SIBLING_PORT_FIELD_NUMBER: _ClassVar[int]
    ECHO_S_FIELD_NUMBER: _ClassVar[int]
    progress: _containers.RepeatedCompositeFieldContainer[Progress]
    load: Load
    step: Step
    failure: str
    spans: _containers.RepeatedCompositeFieldContainer[Span]
    is_lasting: bool
    stranded: str
    dead_experts: _containers.RepeatedScalarFieldContainer[str]
    at_work: AtWork
    sibling_port: int
    echo_s: float
    def __init__(self, progress: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ..., failure: _Optional[str] = ..., spans: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., is_lasting: bool = ..., stranded: _Optional[str] = ..., dead_experts: _Optional[_Iterable[str]] = ..., at_work: _Optional[_Union[AtWork, _Mapping]] = ..., sibling_port: _Optional[int] = ..., echo_s: _Optional[float] = ...) -> None: ...

class AtWork(_message.Message):
    __slots__ = ("job_ids", "wants_receipt")
    JOB_IDS_FIELD_NUMBER: _ClassVar[int]
    WANTS_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    job_ids: _containers.RepeatedScalarFieldContainer[int]
    wants_receipt: bool
    def __init__(self, job_ids: _Optional[_Iterable[int]] = ..., wants_receipt: bool = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("worker", "track", "name", "start_ns", "end_ns", "layer", "micro_batch")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TRACK_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    START_NS_FIELD_NUMBER: _ClassVar[int]
    END_NS_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    MICRO_BATCH_FIELD_NUMBER: _ClassVar[int]
    worker: str
    track: str
    name: str
    start_ns: int
    end_ns: int
    layer: int
    micro_batch: int
    def __init__(self, worker: _Optional[str] = ..., track: _Optional[str] = ..., name: _Optional[str] = ..., start_ns: _Optional[int] = ..., end_ns: _Optional[int] = ..., layer: _Optional[int] = ..., micro_batch: _Optional[int] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("job_id", "admission", "prompt_logprobs", "token_id", "position", "logprob", "finish_reason", "error", "is_overloaded", "is_invalid", "routed_experts", "is_unavailable")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    ADMISSION_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    IS_OVERLOADED_FIELD_NUMBER: _ClassVar[int]
    IS_INVALID_FIELD_NUMBER: _ClassVar[int]
    ROUTED_EXPERTS_FIELD_NUMBER: _ClassVar[int]
    IS_UNAVAILABLE_FIELD_NUMBER: _ClassVar[int]
    job_id: int
    admission: Admission
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenLogprob]
    token_id: int
    position: int
    logprob: _inference_pb2.TokenLogprob
    finish_reason: _inference_pb2.FinishReason
    error: str
    is_overloaded: bool
    is_invalid: bool
    routed_experts: _inference_pb2.RoutedExperts
    is_unavailable: bool
    def __init__(self, job_id: _Optional[int] = ..., admission: _Optional[_Union[Admission, _Mapping]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[_inference_pb2.TokenLogprob, _Mapping]]] = ..., token_id: _Optional[int] = ..., position: _Optional[int] = ..., logprob: _Optional[_Union[_inference_pb2.TokenLogprob, _Mapping]] = ..., finish_reason: _Optional[_Union[_inference_pb2.FinishReason, str]] = ..., error: _Optional[str] = ..., is_overloaded: bool = ..., is_invalid: bool = ..., routed_experts: _Optional[_Union[_inference_pb2.RoutedExperts, _Mapping]] = ..., is_unavailable: bool = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("queued_s", "cached_tokens", "system_fingerprint")
    QUEUED_S_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SYSTEM_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    queued_s: float
    cached_tokens: int
    system_fingerprint: str
    def __init__(self, queued_s: _Optional[float] = ..., cached_tokens: _Optional[int] = ..., system_fingerprint: _Optional[str] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("running", "waiting", "used_blocks", "total_blocks", "queued_s")
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    USED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_S_FIELD_NUMBER: _ClassVar[int]
    running: int
    waiting: int
    used_blocks: int
    total_blocks: int
    queued_s: float
    def __init__(self, running: _Optional[int] = ..., waiting: _Optional[int] = ..., used_blocks: _Optional[int] = ..., total_blocks: _Optional[int] = ..., queued_s: _Optional[float] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("tokens", "token_budget", "preemptions", "seconds")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BUDGET_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    token_budget: int
    preemptions: int
    seconds: float
    def __init__(self, tokens: _Optional[int] = ..., token_budget: _Optional[int] = ..., preemptions: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...
