"""Errors in the shape that OpenAI's clients read."""

import json
from collections.abc import Mapping

from fastapi import Response

# A message may quote a value of the request, which may be megabytes long.
_MAX_MESSAGE_LENGTH = 1000
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self._status = status
        self._headers = headers
        if len(message) > _MAX_MESSAGE_LENGTH:
            message = message[:_MAX_MESSAGE_LENGTH] + "..."
        kind = _TYPES.get(status, "invalid_request_error")
        param = param and param[:_MAX_MESSAGE_LENGTH]
        self.body = json.dumps({"error": {"message": message, "type": kind, "param": param, "code": code}}).encode()

    def response(self) -> Response:
        return Response(self.body, self._status, self._headers, "application/json")
