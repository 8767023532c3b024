"""What a generation returns, under vLLM's names."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    """The token's place among all tokens at its position, from 1."""
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int = 0
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """Includes the token that stopped the request, which `text` leaves out."""
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    """Either "stop" or "length"."""


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """Starts with None, since nothing predicts the first token."""
    finished: bool = False
    num_cached_tokens: int = 0
