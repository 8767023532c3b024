from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

class EngineOptions:
    model: Path
    device: str
    dtype: str
    load_format: str
    seed: int
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int | None
    block_size: int
    num_kv_blocks: int | None
    gpu_memory_utilization: float
    ops: Path
    ops_json: str
    trace: Path
    strict: bool
    deterministic: bool
    on_warning: Callable[[str], None]
    on_load_progress: Callable[[int, int], None]

class SamplingParams:
    max_tokens: int | None
    ignore_eos: bool
    stop_token_ids: list[int]
    logprobs: int | None
    prompt_logprobs: int | None

class Logprob:
    token_id: int
    logprob: float
    rank: int

class TokenOutput:
    request_id: int
    token_id: int
    finish_reason: str | None
    logprobs: list[Logprob]
    prompt_logprobs: list[list[Logprob]]

class Engine:
    device: str
    dtype: str
    max_model_len: int
    def __init__(self, options: EngineOptions) -> None: ...
    def add_request(self, prompt: Sequence[int], params: SamplingParams) -> int: ...
    def abort_all_requests(self) -> None: ...
    def advance(self, seconds: float) -> list[TokenOutput]: ...

def check_config(folder: Path) -> None: ...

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
def list_providers(device: str) -> tuple[str, list[tuple[str, str, int, str]]]: ...

class _Operators:
    def __getattr__(self, name: str) -> Callable[[tuple[Any, ...], str | int | None, int | None], list[Any]]: ...

ops: _Operators
