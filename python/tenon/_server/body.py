"""Reads a request's JSON, within limits."""

import asyncio
import codecs
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pydantic
import pydantic_core
from fastapi import Request

from tenon._server.errors import ApiError
from tenon._server.protocol import Fields

_MAX_BYTES = 8 << 20
# Parsing and checking hold the GIL, and so pause every stream, for a time that grows with the number of values.
_MAX_VALUES = 1 << 19
_MAX_DEPTH = 200  # The parser's own.
_SECONDS_TO_ARRIVE = 60
# A larger body would hold up the event loop. A smaller one does not repay the way to a thread and back.
_MAX_INLINE_BYTES = 16 << 10
_workers = ThreadPoolExecutor(max_workers=4, thread_name_prefix="tenon-prompts")

_Fields = TypeVar("_Fields", bound=Fields)
_Result = TypeVar("_Result")


class Body:
    def __init__(self, content: bytes) -> None:
        self._content = content

    @classmethod
    async def read(cls, request: Request) -> "Body":
        try:
            return cls(await asyncio.wait_for(_receive(request), _SECONDS_TO_ARRIVE))
        except asyncio.TimeoutError:
            raise ApiError(f"the body did not arrive within {_SECONDS_TO_ARRIVE} seconds", status=408) from None

    async def work(self, task: Callable[[], _Result]) -> _Result:
        """Runs something that takes time in proportion to the body."""
        if len(self._content) <= _MAX_INLINE_BYTES:
            return task()
        return await asyncio.get_running_loop().run_in_executor(_workers, task)

    async def handle(self, kind: type[_Fields], handler: Callable[[_Fields], _Result]) -> _Result:
        """Gives `handler` the checked fields. Its ValueError, too, is the client's fault."""

        def task() -> _Result:
            try:
                return handler(kind.read(self._parse()))
            except pydantic.ValidationError as error:
                raise _name_first_fault(error) from None
            except ValueError as error:
                subject = re.split(r"\W", str(error).removeprefix("the "), maxsplit=1)[0]
                raise ApiError(str(error), subject if subject in kind.model_fields else None) from None

        return await self.work(task)

    def _parse(self) -> dict[str, Any]:
        if sum(map(self._content.count, b",]}")) > _MAX_VALUES:
            raise ApiError(f"the body has more than the limit of {_MAX_VALUES} commas and closing brackets", status=413)
        try:
            content = pydantic_core.from_json(self._content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            if "recursion limit" in str(error):
                raise ApiError(f"the body is nested more than {_MAX_DEPTH} deep") from None
            raise ApiError(f"the body is not valid UTF-8 JSON: {error}") from None
        if not isinstance(content, dict):
            raise ApiError("the body must be a JSON object")
        return content


async def _receive(request: Request) -> bytes:
    def check(size: int) -> None:
        if size > _MAX_BYTES:
            raise ApiError(f"the body is larger than the limit of {_MAX_BYTES} bytes", status=413)

    check(int(request.headers.get("content-length", 0)))
    content = bytearray()
    async for piece in request.stream():
        content += piece
        check(len(content))
    return bytes(content)


def _name_first_fault(error: pydantic.ValidationError) -> ApiError:
    fault = error.errors(include_url=False, include_input=False)[0]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
    return ApiError(f"{place}: {fault['msg']}", place)
