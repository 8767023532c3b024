"""Splits a model's text into thinking, content and tool calls. The result does not depend on how the text is cut.

The grammar reads from top to bottom, as generators that yield whenever they need more text.
"""

import json
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import pydantic_core

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

ToolFormat = Literal["hermes", "llama3_json"]
_Result = TypeVar("_Result")
_Reading = Generator[None, None, _Result]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


@dataclass(slots=True)
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Text that looks like a call but is not a whole and valid one stays in the content."""

    def __init__(self, prompt: str, *, thinks: bool, tools: ToolFormat | None, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._unread = ""
        self._has_ended = False
        self._parsed = Parsed()
        # Some templates open the thinking themselves.
        self._reading = self._reply(thinks, thinks and prompt.rstrip().endswith(THINK_START), tools)

    def add(self, text: str, *, is_last: bool) -> Parsed:
        """Returns what has become certain."""
        self._unread += text
        self._has_ended = is_last
        self._parsed = Parsed()
        next(self._reading, None)
        return self._parsed

    def _reply(self, thinks: bool, is_thinking: bool, tools: ToolFormat | None) -> _Reading[None]:
        if thinks and ((yield from self._accept(THINK_START)) or is_thinking):
            yield from self._skip_space()
            yield from self._copy_until(THINK_END, "reasoning")
            yield from self._skip_space()
        if tools == "hermes":
            yield from self._tagged_calls()
        elif tools == "llama3_json":
            yield from self._bare_calls()
        while True:
            self._parsed.content += self._take(len(self._unread))
            yield

    def _tagged_calls(self) -> _Reading[None]:
        """<tool_call>{"name": ..., "arguments": {...}}</tool_call>, anywhere."""
        while opening := (yield from self._copy_until(CALL_START, "content")):
            source = yield from self._object()
            if call := _read_call(source):
                self._parsed.calls.append(call)
                yield from self._accept(CALL_END)
                yield from self._drop_final_space()
            else:
                self._parsed.content += opening + source

    def _bare_calls(self) -> _Reading[None]:
        """{"name": ..., "parameters": {...}}; ..., at the start. Only the name tells one from an answer in JSON."""
        opening = yield from self._accept(PYTHON_TAG)
        while True:
            source = yield from self._object()
            call = _read_call(source)
            if call is None or call.name not in self._tool_names:
                self._parsed.content += opening + source
                return
            self._parsed.calls.append(call)
            opening = yield from self._accept(";")
            yield from self._drop_final_space()
            if not self._unread:
                return

    def _take(self, length: int) -> str:
        taken, self._unread = self._unread[:length], self._unread[length:]
        return taken

    def _peek(self) -> _Reading[str]:
        """What follows any white space. Empty only at the end."""
        while not (rest := self._unread.lstrip()) and not self._has_ended:
            yield
        return rest

    def _skip_space(self) -> _Reading[None]:
        self._unread = yield from self._peek()

    def _drop_final_space(self) -> _Reading[None]:
        if not (yield from self._peek()):
            self._unread = ""

    def _accept(self, tag: str) -> _Reading[str]:
        """Takes white space and the tag, or nothing if something else comes."""
        while len(rest := self._unread.lstrip()) < len(tag) and tag.startswith(rest) and not self._has_ended:
            yield
        return self._take(len(self._unread) - len(rest) + len(tag)) if rest.startswith(tag) else ""

    def _copy_until(self, tag: str, target: Literal["reasoning", "content"]) -> _Reading[str]:
        """Takes and returns the tag with the white space before it, or nothing if the text ends first."""
        while True:
            start = self._unread.find(tag)
            if start < 0:
                start = self._unread.rfind(tag[0])
                if start < 0 or not tag.startswith(self._unread[start:]):
                    start = len(self._unread)
            is_over = self._has_ended and tag not in self._unread
            text = self._take(len(self._unread) if is_over else len(self._unread[:start].rstrip()))
            setattr(self._parsed, target, getattr(self._parsed, target) + text)
            if is_over or tag in self._unread:
                return (yield from self._accept(tag))
            yield

    def _object(self) -> _Reading[str]:
        """Takes white space and balanced braces, or nothing if no brace comes, or all if they never balance."""
        if not (yield from self._peek()).startswith("{"):
            return ""
        place, depth, is_quoted = self._unread.index("{") + 1, 1, False
        while depth > 0:
            while place >= len(self._unread):
                if self._has_ended:
                    return self._take(place)
                yield
            character = self._unread[place]
            place += 2 if is_quoted and character == "\\" else 1
            if character == '"':
                is_quoted = not is_quoted
            elif not is_quoted:
                depth += (character == "{") - (character == "}")
        return self._take(place)


def _read_call(source: str) -> ToolCall | None:
    try:
        call = pydantic_core.from_json(source.lstrip())
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):  # Some models quote the object, as OpenAI's API does.
            arguments = pydantic_core.from_json(arguments or "{}")
        if not (isinstance(name, str) and name and isinstance(arguments, dict | None)):
            return None
        return ToolCall(name, json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False))
    except ValueError:
        return None
