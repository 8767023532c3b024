"""The model as the endpoints see it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tenon._llm import LLM
from tenon._request import Request
from tenon._sampling import SamplingParams
from tenon._server.errors import ApiError
from tenon._server.formats import Formats, choose_formats
from tenon._server.protocol import Conversation
from tenon._tokenizer import Tokenizer


class ServedModel:
    def __init__(
        self, llm: LLM, names: Sequence[str], *, chat_template: str | None, tool_parser: str, reasoning_parser: str
    ) -> None:
        self.names = names
        self.engine = llm._engine
        self._frontend = llm._frontend
        self._render = partial(self._frontend.chat_prompt, chat_template=chat_template)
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

    def chat_prompt(self, conversation: Conversation) -> dict[str, Any]:
        return self._render(
            conversation.messages,
            tools=conversation.tools or None,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            chat_template_kwargs=conversation.chat_template_kwargs,
        )

    def prepare(self, prompt: dict[str, Any], params: SamplingParams, *, field: str, asked: int | None) -> Request:
        """`asked` is the number of new tokens that the client wants room for, if it said."""
        length, most = len(prompt["prompt_token_ids"]), self.engine.max_model_len
        if length + (asked or 1) > most:
            answer = f"{asked} more were asked for" if asked else "the answer needs at least 1"
            message = f"this model's maximum context length is {most} tokens, but the prompt has {length} and {answer}"
            raise ApiError(message, field, code="context_length_exceeded")
        return self._frontend.prepare(prompt, params)
