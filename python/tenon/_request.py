"""Builds one request's result from the engine's tokens."""

from tenon import _native
from tenon._outputs import CompletionOutput, Logprob, RequestOutput
from tenon._sampling import SamplingParams
from tenon._tokenizer import Detokenizer, Tokenizer


class Request:
    def __init__(
        self, request_id: int, text: str | None, prompt: list[int], params: SamplingParams, tokenizer: Tokenizer | None
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer, prompt, skip_special_tokens=bool(params.skip_special_tokens)
        )
        self._num_decoded = 0
        self._completion = CompletionOutput()
        if params.logprobs is not None:
            self._completion.logprobs, self._completion.cumulative_logprob = [], 0.0
        self.result = RequestOutput(str(request_id), text, prompt, [self._completion])
        if params.prompt_logprobs is not None:
            self.result.prompt_logprobs = [None]

    def add(self, token: _native.TokenOutput) -> None:
        completion = self._completion
        completion.token_ids.append(token.token_id)
        completion.finish_reason = token.finish_reason
        self.result.finished = completion.finish_reason is not None
        if completion.logprobs is not None and completion.cumulative_logprob is not None:
            completion.logprobs.append(self._by_token(token.logprobs))
            completion.cumulative_logprob += token.logprobs[0].logprob
        if self.result.prompt_logprobs is not None:
            self.result.prompt_logprobs += map(self._by_token, token.prompt_logprobs)

    def update_text(self) -> None:
        completion = self._completion
        if self._detokenizer:
            end = len(completion.token_ids) - (completion.finish_reason == "stop")
            new_tokens = completion.token_ids[self._num_decoded : end]
            completion.text += self._detokenizer.add(new_tokens, is_last=self.result.finished)
            self._num_decoded = end

    def _by_token(self, entries: list[_native.Logprob]) -> dict[int, Logprob]:
        return {
            entry.token_id: Logprob(
                entry.logprob, entry.rank, self._tokenizer.decode([entry.token_id]) if self._tokenizer else None
            )
            for entry in entries
        }
