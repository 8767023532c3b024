"""A checked request, and the updates that add up to its result."""

from dataclasses import dataclass
from functools import cached_property

from tenon import _native
from tenon._lora_request import LoRARequest
from tenon._outputs import CompletionOutput, Logprob, RequestOutput
from tenon._sampling import SamplingParams, native_params
from tenon._text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Adapter:
    """The engine keeps the adapter for as long as this lives."""

    id: int


@dataclass(frozen=True)
class Request:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    """Its own copy, with the checkpoint's defaults filled in."""
    tokenizer: Tokenizer | None
    cache_salt: str = ""
    """Requests share cached prefixes only if their salts are equal."""
    is_reply: bool = False
    """The answer opens a new turn of a chat, so its text does not continue the prompt's."""
    grammar: _native.Grammar | None = None
    adapter: Adapter | None = None
    lora_request: LoRARequest | None = None
    engine_id: int = 0
    """Its adapter, its grammar and its check hold only for that engine."""

    def settings(self, index: int) -> _native.SamplingParams:
        """What the engine gets for one choice."""
        if index == 0:
            return self._first_settings
        settings = self._new_settings()
        settings.prompt_logprobs = None  # So the other choices share the first one's pages.
        if settings.seed is not None:
            settings.seed = (settings.seed + index + 2**63) % 2**64 - 2**63
        return settings

    def _new_settings(self) -> _native.SamplingParams:
        settings = native_params(self.params)
        settings.cache_salt, settings.grammar = self.cache_salt, self.grammar
        if self.adapter:
            settings.adapter = self.adapter.id
        return settings

    @cached_property
    def _first_settings(self) -> _native.SamplingParams:
        """Made once, for the check and for the submission."""
        return self._new_settings()

    def empty_result(self) -> RequestOutput:
        outputs = [CompletionOutput(index) for index in range(self.params.n)]
        if self.params.logprobs is not None:
            for output in outputs:
                output.logprobs, output.cumulative_logprob = [], 0.0
        return RequestOutput(
            self.request_id, self.prompt, self.prompt_token_ids, outputs, lora_request=self.lora_request
        )


@dataclass(slots=True)
class Update:
    """What one choice has added since its last update. The fields are those of CompletionOutput and RequestOutput."""

    request_index: int
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    """Each has the chosen token first."""
    finish_reason: str | None
    stop_reason: int | str | None
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """Whole, in the first update of choice 0."""
    num_cached_tokens: int
    """The request's are those of choice 0, since the others find its prompt in the cache."""
    error: str | None = None
    """Why this choice alone has failed, if its `finish_reason` is "error"."""
    ends_request: bool = False
    """Every choice of the request has now ended."""

    def add_to(self, result: RequestOutput) -> None:
        output = result.outputs[self.index]
        # CPython extends a string in place only through a local variable that is its one reference.
        text, output.text = output.text, ""
        text += self.text
        output.text = text
        output.token_ids += self.token_ids
        if self.logprobs and output.logprobs is not None and output.cumulative_logprob is not None:
            output.logprobs += self.logprobs
            for entries, token in zip(self.logprobs, self.token_ids, strict=True):
                output.cumulative_logprob += entries[token].logprob
        if self.index == 0:
            result.num_cached_tokens = self.num_cached_tokens
            result.prompt_logprobs = result.prompt_logprobs or self.prompt_logprobs
        if self.finish_reason:
            output.finish_reason, output.stop_reason, output.error = self.finish_reason, self.stop_reason, self.error
            result.finished = self.ends_request
