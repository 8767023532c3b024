"""A checked request, and how the engine's tokens become its text."""

from dataclasses import dataclass

from tenon import _native
from tenon._outputs import CompletionOutput, Logprob, RequestOutput
from tenon._sampling import SamplingParams, native_params, stop_strings
from tenon._stop_strings import StopStrings
from tenon._tokenizer import Detokenizer, Tokenizer


@dataclass(frozen=True)
class Request:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    """Its own copy, with the checkpoint's defaults filled in."""
    tokenizer: Tokenizer | None

    def settings(self, index: int) -> _native.SamplingParams:
        """What the engine gets for one choice."""
        settings = native_params(self.params)
        if self.tokenizer and self.tokenizer.eos_token_id is not None and not self.params.ignore_eos:
            settings.stop_token_ids = [*settings.stop_token_ids, self.tokenizer.eos_token_id]
        if index > 0:
            settings.prompt_logprobs = None  # So the other choices share the first one's blocks.
            if settings.seed is not None:
                settings.seed = (settings.seed + index + 2**63) % 2**64 - 2**63
        return settings

    def empty_result(self) -> RequestOutput:
        outputs = [CompletionOutput(index) for index in range(self.params.n)]
        if self.params.logprobs is not None:
            for output in outputs:
                output.logprobs, output.cumulative_logprob = [], 0.0
        return RequestOutput(self.request_id, self.prompt, self.prompt_token_ids, outputs)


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

    def add_to(self, result: RequestOutput) -> None:
        output = result.outputs[self.index]
        output.text += self.text
        output.token_ids += self.token_ids
        if self.logprobs and output.logprobs is not None and output.cumulative_logprob is not None:
            output.logprobs += self.logprobs
            for entries, token in zip(self.logprobs, self.token_ids, strict=True):
                output.cumulative_logprob += entries[token].logprob
        if self.index == 0:
            result.num_cached_tokens = self.num_cached_tokens
            result.prompt_logprobs = result.prompt_logprobs or self.prompt_logprobs
        if self.finish_reason:
            output.finish_reason, output.stop_reason = self.finish_reason, self.stop_reason
            result.finished = all(other.finish_reason for other in reversed(result.outputs))


class Choice:
    """One of a request's `n` answers, which the engine runs as a request of its own."""

    def __init__(self, request: Request, request_index: int, index: int) -> None:
        self.request = request
        self.index = index
        self._request_index = request_index
        self._num_tokens = 0
        params = request.params
        self._tokenizer = request.tokenizer if params.detokenize else None
        self._detokenizer = self._tokenizer and Detokenizer(
            self._tokenizer, request.prompt_token_ids, skip_special_tokens=params.skip_special_tokens
        )
        strings = stop_strings(params)
        self._stops = StopStrings(strings, include_in_output=params.include_stop_str_in_output) if strings else None

    def advance(self, progress: _native.Progress) -> Update:
        params = self.request.params
        update = Update(
            request_index=self._request_index,
            index=self.index,
            text="",
            token_ids=progress.token_ids,
            logprobs=None,
            finish_reason=progress.finish_reason,
            stop_reason=None,
            prompt_logprobs=None,
            num_cached_tokens=progress.num_cached_tokens,
        )
        if update.finish_reason == "stop" and update.token_ids[-1] in (params.stop_token_ids or ()):
            update.stop_reason = update.token_ids[-1]
        if self._detokenizer:
            self._add_text(update, self._detokenizer)
        if params.logprobs is not None:
            update.logprobs = [self._by_token(entries) for entries in progress.logprobs[: len(update.token_ids)]]
        if params.prompt_logprobs is not None and self.index == 0 and self._num_tokens == 0:
            update.prompt_logprobs = [None, *map(self._by_token, progress.prompt_logprobs)]
        self._num_tokens += len(update.token_ids)
        return update

    def _add_text(self, update: Update, detokenizer: Detokenizer) -> None:
        """Drops the tokens that the engine made after a stop string, before it could be told."""
        params = self.request.params
        has_ended = update.finish_reason is not None
        hides_last = update.finish_reason == "stop" and not params.include_stop_str_in_output
        shown = update.token_ids[:-1] if hides_last else update.token_ids
        if self._stops is None:
            update.text = detokenizer.add(shown, is_last=has_ended)
            return
        for count in range(1, len(update.token_ids) + 1):
            is_last = has_ended and count == len(update.token_ids)
            piece = detokenizer.add(shown[count - 1 : count], is_last=is_last)
            text, stop = self._stops.add(piece, may_stop=self._num_tokens + count > params.min_tokens, is_last=is_last)
            update.text += text
            if stop is not None:
                del update.token_ids[count:]
                update.finish_reason, update.stop_reason = "stop", stop
                return

    def _by_token(self, entries: list[_native.Logprob]) -> dict[int, Logprob]:
        by_token = {}
        for entry in entries:
            spelling = self._tokenizer.token_bytes(entry.token_id) if self._tokenizer else None
            text = None if spelling is None else spelling.decode(errors="replace")
            by_token[entry.token_id] = Logprob(entry.logprob, entry.rank, text, spelling)
        return by_token
