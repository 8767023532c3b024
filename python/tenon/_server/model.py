"""The model as the endpoints see it."""

from collections.abc import Sequence
from functools import partial

from tenon._chat_template import ChatTemplate
from tenon._llm import LLM
from tenon._request import Request
from tenon._sampling import SamplingParams
from tenon._server.errors import ApiError
from tenon._server.formats import Formats, choose_formats
from tenon._server.protocol import Conversation
from tenon._tokenizer import Tokenizer

# Each takes some hundred bytes until it has been sent.
_MAX_LOGPROBS = 1 << 22
_CHARACTERS_AT_A_TIME = 1 << 16


class ServedModel:
    def __init__(
        self, llm: LLM, names: Sequence[str], *, chat_template: str | None, tool_parser: str, reasoning_parser: str
    ) -> None:
        self.names = names
        self.engine = llm._engine
        self._frontend = llm._frontend
        template = None if chat_template is None else ChatTemplate(chat_template, self.tokenizer.special_tokens)
        self._render = partial(self._frontend.chat_text, chat_template=template)
        self.formats = Formats()
        if self._frontend.tokenizer:
            self.formats = choose_formats(self.tokenizer, self._render, tool_parser, reasoning_parser)

    @property
    def tokenizer(self) -> Tokenizer:
        if self._frontend.tokenizer is None:
            raise ApiError("the server runs with --skip-tokenizer-init, so it takes only prompts of token ids")
        return self._frontend.tokenizer

    @property
    def default_max_tokens(self) -> int | None:
        return self._frontend.defaults.max_tokens

    def name_for(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            message = f"this server has the model {self.names[0]!r}, and not {asked!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return asked or self.names[0]

    def chat_text(self, conversation: Conversation) -> str:
        return self._render(
            conversation.messages,
            tools=conversation.tools or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            chat_template_kwargs=conversation.chat_template_kwargs,
        )

    def is_far_longer(self, text: str, num_tokens: int) -> bool:
        """Tokenizing takes hundreds of bytes for each token, so a huge text is first sized piece by piece."""
        count = 0
        for end in range(_CHARACTERS_AT_A_TIME, len(text), _CHARACTERS_AT_A_TIME):
            count += len(self.tokenizer.encode(text[end - _CHARACTERS_AT_A_TIME : end], add_special_tokens=False))
            if count > 2 * num_tokens:  # The cuts add a few tokens, but nothing like as many again.
                return True
        return False

    def prepare(
        self,
        prompt: str | list[int],
        params: SamplingParams,
        *,
        add_special_tokens: bool,
        field: str,
        asked: int | None,
    ) -> Request:
        """`asked` is the number of new tokens that the client wants room for, if it said."""
        most = self.engine.max_model_len

        def too_long(cause: str) -> ApiError:
            message = f"this model's maximum context length is {most} tokens, but the prompt has {cause}"
            return ApiError(message, field, code="context_length_exceeded")

        text = prompt if isinstance(prompt, str) else None
        if text and self.is_far_longer(text, most):
            raise too_long(f"far more, in {len(text)} characters")
        ids = (
            self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if isinstance(prompt, str) else prompt
        )
        if len(ids) + (asked or 1) > most:
            raise too_long(f"{len(ids)} and the answer " + (f"may take {asked}" if asked else "needs at least 1"))
        return self._frontend.prepare({"prompt": text, "prompt_token_ids": ids}, params)

    def check_logprobs(self, requests: Sequence[Request]) -> None:
        count = 0
        for request in requests:
            params, length = request.params, len(request.prompt_token_ids)
            if params.prompt_logprobs is not None:
                count += params.n * length * (params.prompt_logprobs + 1)
            if params.logprobs is not None:
                count += params.n * (params.max_tokens or self.engine.max_model_len - length) * (params.logprobs + 1)
        if count > _MAX_LOGPROBS:
            message = f"the reply could hold {count} logprobs, and the limit is {_MAX_LOGPROBS}; lower max_tokens or n"
            raise ApiError(message, "logprobs")
