"""Turns prompts and conversations into requests that the engine will accept. Any thread may use it."""

import copy
import itertools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypedDict
from weakref import WeakKeyDictionary

from tenon import _native
from tenon._arguments import token_ids
from tenon._checkpoint.generation_config import GenerationDefaults
from tenon._engine.adapters import Adapters
from tenon._engine.engine import Engine
from tenon._engine.request import Request
from tenon._formats import ReplyFormat, choose_format
from tenon._grammar.rules import whole_grammar
from tenon._lora_request import LoRARequest
from tenon._sampling import SamplingParams
from tenon._structured_outputs import StructuredOutputsParams
from tenon._text.chat_template import ChatTemplate, Conversation
from tenon._text.control_tokens import ControlTokens
from tenon._text.messages import Message, count_pieces
from tenon._text.tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")
_CHARACTERS_AT_A_TIME = 1 << 16


class _PromptOptions(TypedDict, total=False):
    cache_salt: str


class TextPrompt(_PromptOptions):
    prompt: str


class TokensPrompt(_PromptOptions):
    prompt_token_ids: list[int]


PromptType = str | TextPrompt | TokensPrompt


@dataclass(frozen=True)
class TokenizedPrompt:
    text: str | None
    token_ids: list[int]
    cache_salt: str = ""
    is_reply: bool = False
    """The answer opens a new turn of a chat."""

    def salted(self, cache_salt: object) -> "TokenizedPrompt":
        """Checks a salt that a user gave. None is none."""
        if cache_salt is None:
            return self
        if not isinstance(cache_salt, str) or not cache_salt:
            raise ValueError(f"cache_salt must be text that is not empty, got {cache_salt!r}")
        return replace(self, cache_salt=cache_salt.encode(errors="backslashreplace").decode())


class PromptTooLongError(ValueError):
    """The text is so far past the limit that it was not tokenized."""

    def __init__(self, most: int, size: str) -> None:
        super().__init__(
            f"this model's maximum context length is {most} tokens, but the prompt has far more, in {size}"
        )


class Frontend:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        adapters: Adapters,
        *,
        draws_afresh: bool,
    ) -> None:
        """`draws_afresh` seeds each request by chance, and so leaves the engine's seed to dummy weights."""
        self.tokenizer = tokenizer
        self.defaults = defaults
        self.adapters = adapters
        self._engine = engine
        self._draws_afresh = draws_afresh
        self._request_ids = itertools.count()
        self._control_tokens: WeakKeyDictionary[ChatTemplate, ControlTokens] = WeakKeyDictionary()
        self._formats: WeakKeyDictionary[ChatTemplate, ReplyFormat] = WeakKeyDictionary()

    def prepare(
        self, prompt: Prompt | TokenizedPrompt, params: SamplingParams, lora_request: LoRARequest | None = None
    ) -> Request:
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams, got {type(params).__name__}")
        if not isinstance(prompt, TokenizedPrompt):
            prompt = self.read_prompt(prompt)
        params = self.fill(params, prompt_length=len(prompt.token_ids))
        if params.stop:
            self._need_tokenizer("a stop string")
        if self._draws_afresh and params.seed in (None, -1):
            params.seed = secrets.randbits(62)
        request = Request(
            str(next(self._request_ids)),
            prompt.text,
            prompt.token_ids,
            params,
            self.tokenizer,
            cache_salt=prompt.cache_salt,
            is_reply=prompt.is_reply,
            grammar=self._compile(params.structured_outputs) if params.structured_outputs else None,
            adapter=self.adapters.get(lora_request),
            lora_request=lora_request,
            engine_id=self._engine.id,
        )
        self._engine.check(request.prompt_token_ids, request.settings(0))
        return request

    def fill(self, params: SamplingParams, *, prompt_length: int) -> SamplingParams:
        room = self._engine.max_model_len - prompt_length
        return self.defaults.fill(params, prompt_length=prompt_length, room=room, has_text=self.tokenizer is not None)

    def read_prompt(self, prompt: Prompt) -> TokenizedPrompt:
        """Takes text, or one of vLLM's dicts."""
        fields = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, Mapping) or not fields:
            raise ValueError(f'a prompt must be text or {{"prompt_token_ids": [...]}}, got {type(prompt).__name__}')
        if unknown := sorted(map(str, fields.keys() - _PROMPT_KEYS)):
            raise ValueError(f"a prompt's keys are {', '.join(_PROMPT_KEYS)}, not {', '.join(unknown)}")
        text = fields.get("prompt")
        if "prompt_token_ids" in fields:
            tokenized = TokenizedPrompt(text, token_ids("prompt_token_ids", fields["prompt_token_ids"]))
        elif isinstance(text, str):
            tokenized = self.text_prompt(text)
        else:
            raise ValueError(f"prompt must be text, got {type(text).__name__}")
        return tokenized.salted(fields.get("cache_salt"))

    def text_prompt(self, text: str, *, add_special_tokens: bool = True, limit: int | None = None) -> TokenizedPrompt:
        """Special-token strings become those tokens. `limit` is `max_model_len` by default."""
        tokenizer = self._need_tokenizer("a text prompt")
        self._refuse_far_longer(text, limit or self._engine.max_model_len)
        return TokenizedPrompt(text, tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def chat_prompt(self, messages: Sequence[Message], *, limit: int | None = None, **options: Any) -> TokenizedPrompt:
        """Special-token strings in untrusted text stay text. The options are those of `LLM.chat`."""
        most = limit or self._engine.max_model_len
        if (count := count_pieces(messages)) > 2 * most:
            raise PromptTooLongError(most, f"{count} messages, parts and calls")
        template, conversation = self._accept(messages, **options)

        check_length = partial(self._refuse_far_longer, most=most)
        if template not in self._control_tokens:
            self._control_tokens[template] = ControlTokens(self._need_tokenizer("a conversation"), template)
        text, ids = self._control_tokens[template].encode(conversation, template.text, check_length)
        return TokenizedPrompt(text, ids, is_reply=not conversation.continues_final_message)

    def chat_text(self, messages: Sequence[Message], **options: Any) -> str:
        """What the template itself writes, for learning its formats. Tokenizing it would let a message forge turns."""
        template, conversation = self._accept(messages, **options)
        return template.text(replace(conversation, inlines_calls=False))

    def leave_thinking_free(
        self, params: SamplingParams, prompt: TokenizedPrompt, messages: Sequence[Message], **options: Any
    ) -> SamplingParams:
        """Lets a model that thinks do so before a constrained answer. The rest is as it was for `chat_prompt`."""
        if params.structured_outputs is None:
            return params
        template = self._choose_template(options.get("chat_template"), has_tools=options.get("tools") is not None)
        if template not in self._formats:
            render = partial(self.chat_text, chat_template=template)
            self._formats[template] = choose_format(self._need_tokenizer("a conversation"), render, "none", "auto")
        reply_format = self._formats[template]
        thinking = reply_format.open_thinking(
            prompt.text or "",
            messages,
            partial(self.chat_text, **options),
            continue_final_message=options.get("continue_final_message", False),
        )
        own = copy.copy(params)
        own.structured_outputs = reply_format.constraint(
            tools=(), choice="none", parallel_calls=False, answer=params.structured_outputs, open_thinking=thinking
        )
        return own

    def _compile(self, form: StructuredOutputsParams) -> _native.Grammar:
        tokenizer = self._need_tokenizer("structured_outputs")
        return self._engine.compile_grammar(whole_grammar(form), tokenizer)

    def _accept(
        self,
        messages: Sequence[Message],
        *,
        chat_template: str | ChatTemplate | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> tuple[ChatTemplate, Conversation]:
        template = self._choose_template(chat_template, has_tools=tools is not None)
        if tools is not None and not (isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)):
            raise ValueError("tools must be a list of dicts, each the JSON schema of a function")
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
            raise ValueError("chat_template_kwargs must be a dict whose keys are names")
        if "messages" in variables:
            raise ValueError("chat_template_kwargs cannot replace the messages")
        variables = {"tools": tools, "add_generation_prompt": add_generation_prompt, **variables}
        return template, template.accept(messages, variables, continue_final_message=continue_final_message)

    def _choose_template(self, given: str | ChatTemplate | None, *, has_tools: bool) -> ChatTemplate:
        tokenizer = self._need_tokenizer("a conversation")
        if isinstance(given, ChatTemplate):
            return given
        if given is None:
            given = "tool_use" if has_tools and "tool_use" in tokenizer.template_sources else "default"
            if given not in tokenizer.template_sources:
                raise ValueError("the checkpoint has no chat template")
        if not isinstance(given, str):
            raise ValueError(f"chat_template must be Jinja text, got {type(given).__name__}")
        return tokenizer.template(given)

    def _refuse_far_longer(self, text: str, most: int) -> None:
        """Tokenizing takes hundreds of bytes for each token, so a huge text is first sized piece by piece."""
        if len(text) <= 2 * most:
            return
        tokenizer, count = self._need_tokenizer("text"), 0
        for end in range(_CHARACTERS_AT_A_TIME, len(text), _CHARACTERS_AT_A_TIME):
            count += len(tokenizer.encode(text[end - _CHARACTERS_AT_A_TIME : end], add_special_tokens=False))
            if count > 2 * most:  # The cuts add a few tokens, but nothing like as many again.
                raise PromptTooLongError(most, f"{len(text)} characters")

    def _need_tokenizer(self, subject: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(f"{subject} needs the tokenizer, but skip_tokenizer_init is set")
        return self.tokenizer
