"""What the replies of both endpoints share. A whole reply is its stream's chunks joined, so the two cannot differ."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tenon._outputs import Logprob
from tenon._request import Request, Update
from tenon._server.protocol import Generation

Json = dict[str, Any]

# JSON has no infinity, and this is what OpenAI writes for it.
_LEAST_LOGPROB = -9999.0


class Reply(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, fields: Generation, model: str, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.is_streamed = fields.stream
        self.has_logprobs = any(
            count is not None for count in (requests[0].params.logprobs, requests[0].params.prompt_logprobs)
        )
        self.num_choices = len(requests) * fields.n
        self._options = fields.stream_options
        self._n = fields.n
        self._num_prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self._num_new_tokens = 0
        self._num_cached_tokens = [0] * len(requests)
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK_OBJECT if fields.stream else self.WHOLE_OBJECT,
            "created": int(time.time()),
            "model": model,
        }
        self._joined: list[Json] = [{} for _ in range(self.num_choices)]

    @abstractmethod
    def _pieces(self, update: Update) -> list[Json]:
        """The entries of `choices` that stream an update."""

    def _whole_choice(self, joined: Json) -> Json:
        return joined

    def add(self, update: Update) -> list[Json]:
        """The chunks to stream, if the reply is streamed."""
        self._num_new_tokens += len(update.token_ids)
        if update.index == 0:
            self._num_cached_tokens[update.request_index] = update.num_cached_tokens
        pieces = self._pieces(update)
        if self.is_streamed:
            return [self._chunk(piece) for piece in pieces]
        for piece in pieces:
            _join(self._joined[piece["index"]], piece)
        return []

    def last_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._options.include_usage else []

    def whole(self) -> Json:
        return self._head | {"choices": list(map(self._whole_choice, self._joined)), "usage": self._usage()}

    def _place(self, update: Update) -> int:
        return update.request_index * self._n + update.index

    def _chunk(self, piece: Json) -> Json:
        chunk = self._head | {"choices": [piece]}
        if self._options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        elif self._options.include_usage:
            chunk["usage"] = None
        return chunk

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_new_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._num_cached_tokens)},
        }


def _join(whole: Json, piece: Json) -> None:
    """As a client does: texts and lists grow, and anything else is replaced."""
    for key, value in piece.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _join(whole[key], value)
        elif whole.get(key) is None:
            whole[key] = list(value) if isinstance(value, list) else value
        elif isinstance(value, str | list):
            whole[key] += value
        elif value is not None:
            whole[key] = value


def finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def spell(token_id: int, token_bytes: bytes | None) -> str:
    """OpenAI's spelling, which keeps the parts of a character apart."""
    if token_bytes is None:
        return f"token_id:{token_id}"
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def likeliest(entries: dict[int, Logprob], count: int) -> list[tuple[int, Logprob]]:
    return sorted(entries.items(), key=lambda item: item[1].rank)[:count]


def vllm_prompt_logprobs(positions: Sequence[dict[int, Logprob] | None]) -> list[Json | None]:
    return [
        None
        if entries is None
        else {
            str(token_id): {"logprob": finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
            for token_id, entry in entries.items()
        }
        for entries in positions
    ]
