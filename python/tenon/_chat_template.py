"""Renders a checkpoint's chat template in a sandbox, with the helpers that Transformers gives templates."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

Message = Mapping[str, Any]

# Marks where a final message that is to be continued ends.
_CUT = "TENON-CONTINUES-HERE "


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        if not isinstance(source, str):
            raise ValueError(f"chat_template must be Jinja text, got {type(source).__name__}")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_raise_exception,
            strftime_now=lambda pattern: datetime.now().strftime(pattern),
            tools=None,
            documents=None,
        )
        try:
            self.variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
            self._template = environment.from_string(source)
        except (jinja2.TemplateError, RecursionError) as error:
            raise ValueError(f"the chat template is not valid Jinja: {error}") from None

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final_message: bool = False,
    ) -> str:
        """The conversation, and unless the variables say otherwise, the opening of the assistant's turn."""
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError("messages must be a list of at least one message")
        turns = [_plain_message(message, f"messages[{place}]") for place, message in enumerate(messages)]
        context = {"add_generation_prompt": True, **(variables or {}), "messages": turns}
        if continue_final_message:
            if context["add_generation_prompt"]:
                raise ValueError("continue_final_message needs add_generation_prompt=False")
            turns[-1]["content"] += _CUT
        try:
            text = self._template.render(context)
        except Exception as error:  # A template is the checkpoint's code, and can fail in any way.
            raise ValueError(f"the chat template failed: {error}") from None
        if not continue_final_message:
            return text
        before, cut, after = text.rpartition(_CUT.rstrip())
        if not cut:
            raise ValueError("continue_final_message is set, but the chat template leaves the final message out")
        return before if after.startswith(" ") else before.rstrip()  # A template that trims would have trimmed this.


def _plain_message(message: object, name: str) -> dict[str, Any]:
    """Templates expect content as one string and a call's arguments as an object. OpenAI's clients send neither."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f'{name} must be like {{"role": "user", "content": "Hello"}}')
    if "content" not in message and not message.get("tool_calls"):
        raise ValueError(f"{name} has no content")
    plain = {**message, "content": _plain_content(message.get("content"), name)}
    if isinstance(calls := plain.pop("tool_calls", None), list | tuple):
        plain |= {"tool_calls": [_plain_call(call, name) for call in calls]} if calls else {}
    elif calls is not None:
        raise ValueError(f"{name}: tool_calls must be a list")
    return plain


def _plain_content(content: object, name: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise ValueError(f"{name}: content must be text or a list of parts, got {type(content).__name__}")
    texts = []
    for part in content:
        if isinstance(part, Mapping) and part.get("type", "text") != "text":
            raise ValueError(f"{name}: content of type {part['type']!r} is not supported; Tenon takes only text")
        texts.append(part.get("text") if isinstance(part, Mapping) else part)
        if not isinstance(texts[-1], str):
            raise ValueError(f'{name}: a part of content must be like {{"type": "text", "text": "Hello"}}')
    return "\n".join(map(str, texts))


def _plain_call(call: object, name: str) -> object:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("arguments"), str)):
        return call
    try:
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"] or "{}")}}
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{name}: the arguments of a tool call are not valid JSON: {error}") from None
