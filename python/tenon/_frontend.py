"""Turns prompts and conversations into requests that the engine will accept. Any thread may use it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from tenon._arguments import token_ids
from tenon._chat_template import ChatTemplate, Message
from tenon._engine import Engine
from tenon._request import Request
from tenon._sampling import GenerationDefaults, SamplingParams, stop_strings
from tenon._tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


class Frontend:
    def __init__(self, engine: Engine, tokenizer: Tokenizer | None, defaults: GenerationDefaults) -> None:
        self.tokenizer = tokenizer
        self.defaults = defaults
        self._engine = engine
        self._request_ids = itertools.count()

    def prepare(self, prompt: Prompt, params: SamplingParams) -> Request:
        params = self.defaults.fill(params)
        if stop_strings(params):
            self._need_tokenizer("a stop string")
        request = Request(str(next(self._request_ids)), *self._tokenize(prompt), params, self.tokenizer)
        self._engine.check(request.prompt_token_ids, request.settings(0))
        return request

    def chat_prompt(self, messages: Sequence[Message], **options: Any) -> dict[str, Any]:
        """The options are those of `chat_text`."""
        text = self.chat_text(messages, **options)
        # The template writes the start token itself.
        ids = self._need_tokenizer("a conversation").encode(text, add_special_tokens=False)
        return {"prompt": text, "prompt_token_ids": ids}

    def chat_text(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | ChatTemplate | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        tokenizer = self._need_tokenizer("a conversation")
        if isinstance(chat_template, ChatTemplate):
            template: ChatTemplate | None = chat_template
        elif chat_template is not None:
            template = ChatTemplate(chat_template, tokenizer.special_tokens)
        else:
            template = (tools and tokenizer.tool_template) or tokenizer.chat_template
        if template is None:
            raise ValueError("the checkpoint has no chat template")
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise ValueError("chat_template_kwargs must be a dict whose keys are names")
        if "messages" in variables:
            raise ValueError("chat_template_kwargs cannot replace the messages")
        own = {"tools": tools, "add_generation_prompt": add_generation_prompt}
        return template.render(messages, own | dict(variables), continue_final_message=continue_final_message)

    def _tokenize(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields:
            raise ValueError(f'a prompt must be text or {{"prompt_token_ids": [...]}}, got {type(prompt).__name__}')
        if unknown := sorted(map(str, fields.keys() - {"prompt", "prompt_token_ids"})):
            raise ValueError(f"a prompt's keys are prompt and prompt_token_ids, not {', '.join(unknown)}")
        text = fields.get("prompt")
        if "prompt_token_ids" in fields:
            return text, token_ids("prompt_token_ids", fields["prompt_token_ids"])
        if not isinstance(text, str):
            raise ValueError(f"prompt must be text, got {type(text).__name__}")
        return text, self._need_tokenizer("a text prompt").encode(text, add_special_tokens=True)

    def _need_tokenizer(self, subject: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{subject} needs the tokenizer, but skip_tokenizer_init is set")
        return self.tokenizer
