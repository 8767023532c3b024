from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

class SpeculativeConfig:
    method: str
    model: Path | None
    num_speculative_tokens: int | None
    prompt_lookup_min: int | None
    prompt_lookup_max: int | None
    num_speculative_tokens_per_batch_size: list[list[int]]
    def check(self) -> None: ...

class EngineOptions:
    model: Path
    device: str
    dtype: str
    load_format: str
    quantization: str
    kv_cache_dtype: str
    seed: int
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int | None
    block_size: int | None
    num_kv_blocks: int | None
    gpu_memory_utilization: float
    tensor_parallel_size: int
    ops: Path | None
    ops_json: str
    trace: Path | None
    strict: bool
    deterministic: bool | None
    enable_prefix_caching: bool
    enforce_eager: bool
    hf_overrides: str
    extra_eos_token_ids: list[int]
    speculative_config: SpeculativeConfig
    enable_lora: bool
    max_loras: int
    max_lora_rank: int
    on_warning: Callable[[str], None]
    on_load_progress: Callable[[int, int], None]

class Grammar:
    lark: str

class Llguidance:
    def __init__(self, find: Callable[[str], int], tokenizer: int) -> None: ...
    def grammar(self, matcher: int, lark: str) -> Grammar: ...

class SamplingParams:
    max_tokens: int | None
    ignore_eos: bool
    stop_token_ids: list[int]
    logprobs: int | None
    prompt_logprobs: int | None
    min_tokens: int
    logit_bias: dict[int, float]
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    seed: int | None
    sequence_bias: list[tuple[list[int], float]]
    cache_salt: str
    grammar: Grammar | None
    adapter: int
    def check(self) -> None: ...

class Logprob:
    token_id: int
    logprob: float
    rank: int

class Positions:
    def __iter__(self) -> Iterator[list[Logprob]]: ...
    def __len__(self) -> int: ...

class Progress:
    request_id: int
    token_ids: list[int]
    logprobs: Positions
    prompt_logprobs: Positions
    finish_reason: str | None
    num_cached_tokens: int
    error: str | None

class Delivery:
    progress: list[Progress]
    first_spared: int
    def raise_failure(self) -> None: ...

class EngineStats:
    num_waiting: int
    num_running: int
    num_paused: int
    num_kv_blocks: int
    num_used_kv_blocks: int
    num_prompt_tokens: int
    num_cached_tokens: int
    num_generated_tokens: int
    num_preemptions: int
    num_verifications: int
    num_draft_tokens: int
    num_accepted_tokens: int

class EngineLoop:
    device: str
    dtype: str
    max_model_len: int
    deterministic: bool
    has_tied_head: bool
    def __init__(self, options: EngineOptions) -> None: ...
    def check(self, prompt: Sequence[int], params: SamplingParams) -> None: ...
    def add(self, requests: Sequence[tuple[Sequence[int], SamplingParams]], are_paused: bool = ...) -> list[int]: ...
    def abort(self, ids: Sequence[int]) -> None: ...
    def pause(self, ids: Sequence[int]) -> None: ...
    def resume(self, ids: Sequence[int]) -> None: ...
    def run(self) -> None: ...
    def stop(self) -> None: ...
    def collect(self, patience_seconds: float) -> Delivery | None: ...
    def stats(self) -> EngineStats: ...
    def load_adapter(self, folder: Path) -> int: ...
    def remove_adapter(self, adapter: int) -> None: ...
    def reset_prefix_cache(self) -> None: ...
    def update_weights(self, pairs: list[tuple[str, object]]) -> None: ...
    def sleep(self, level: int) -> None: ...
    def wake_up(self, weights: bool, cache: bool) -> None: ...
    def is_sleeping(self) -> bool: ...
    def vocab_size(self) -> int: ...
    def eos_token_ids(self) -> list[int]: ...

def await_tensor(name: str, tensor: object) -> int: ...
def host_copy(name: str, tensor: object) -> tuple[bytes, int, list[int]]: ...
def are_token_ids(values: list[object]) -> bool: ...
def locate_gguf(model: Path) -> Path | None: ...
def read_gguf_metadata(file: Path, prefix: str) -> str: ...
def check_config(folder: Path, hf_overrides: str, ranks: int) -> ModelConfig: ...
def choose_gpu() -> str: ...
def follow(options: EngineOptions) -> bool: ...
def host_threads() -> int: ...
def launched_rank() -> int | None: ...

class ExplainedCall:
    phase: str
    layer: int | None
    op: str
    parts: list[str]
    provider: str
    slot: int
    kernel: str
    reason: str

def explain(options: EngineOptions) -> list[ExplainedCall]: ...

class Work:
    bytes: float
    flops: float

class StepMeter:
    def __init__(self, options: EngineOptions) -> None: ...
    def prefill(self, lengths: Sequence[int]) -> Work: ...
    def decode(self, contexts: Sequence[int]) -> Work: ...

class Offer:
    op: str
    provider: str
    slot: int
    kernels: list[str]
    selected: bool
    obstacle: str | None

class Failure:
    label: str
    fault: str
    arguments: list[str]

class Tally:
    op: str
    provider: str
    slot: int
    kernel: str
    passed: int
    declined: int
    first_refusal: str
    failures: list[Failure]

class ModelConfig:
    vocab_size: int

class Peaks:
    bytes_per_second: float
    flops_per_second: float

class Timing:
    op: str
    workload: str
    provider: str
    slot: int
    kernel: str
    refusal: str | None
    seconds: float
    bytes: float
    flops: float

class Inventory:
    device: str
    def __init__(self, options: EngineOptions, operators: Sequence[str], providers: Sequence[str]) -> None: ...
    def offers(self) -> list[Offer]: ...
    def measure_peaks(self) -> Peaks: ...
    def time_operators(self, dtype: str, pattern: str, report: Callable[[Timing], None]) -> None: ...
    def conform(
        self, dtypes: Sequence[str], sizes: Sequence[int], cases: str, on_case: Callable[[str], object]
    ) -> list[Tally]: ...

class Tensor:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

LIBRARIES: tuple[str, ...]
OPERATORS: dict[str, dict[str, bool]]
CONTRACTS: dict[str, str]

def add_provider(provider: object, origin: str) -> None: ...
def load_plugin_library(path: Path) -> None: ...
def rope_table(
    max_position_embeddings: int, rope_theta: float, head_dim: int, rotary_dim: int | None, device: str, dtype: str
) -> object: ...
def row_major_bytes(tensor: Tensor) -> bytes: ...
def check_calls(
    options: EngineOptions,
    prompt: Sequence[int],
    max_tokens: int,
    on_fault: Callable[..., None],
    on_call: Callable[[], object],
) -> dict[str, Any]: ...
def record_activations(options: EngineOptions, prompt: Sequence[int], max_tokens: int) -> dict[str, Any]: ...
def plugin_generation() -> int: ...
def selected_plugins(options: EngineOptions) -> list[tuple[str, str]]: ...
def has_provider(op: str, name: str) -> bool: ...

class _Operators:
    def __getattr__(self, name: str) -> Callable[[tuple[Any, ...], str | int | None, int | None], list[Any]]: ...

ops: _Operators
