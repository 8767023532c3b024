"""The engine for an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass

from tenon._engine.frontend import Prompt, TokenizedPrompt
from tenon._engine.loaded_model import LoadedModel
from tenon._engine.request import Request
from tenon._engine.stream import Stream
from tenon._library.controls import AsyncControls
from tenon._library.request_ids import check_new_id, listed_ids
from tenon._library.results import Results
from tenon._lora_request import LoRARequest
from tenon._outputs import RequestOutput
from tenon._sampling import SamplingParams
from tenon._text.printable import printable_errors
from tenon._vllm_arguments import check_call_arguments

# More would hold up the event loop. Less does not repay the way to a thread and back.
_MAX_INLINE_LENGTH = 16 << 10
_MAX_INLINE_CHOICES = 8


@dataclass
class _Claim:
    """Holds a request's id from before it is prepared, when it has no stream yet."""

    stream: Stream | None = None


class AsyncLLM(AsyncControls):
    """A loaded model that streams. It takes the arguments of `LLM`; docs/usage.md describes them."""

    def _own(self, loaded: LoadedModel) -> None:
        super()._own(loaded)
        self._claims: dict[str, _Claim] = {}

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str,
        *,
        lora_request: LoRARequest | None = None,
        **unsupported: object,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields results of the `output_kind` asked for, until one is `finished`. Closing it aborts the request."""
        check_call_arguments("AsyncLLM.generate", unsupported)
        check_new_id(request_id, self._claims)
        claim = self._claims[request_id] = _Claim()

        def start(place: int | None = None) -> Results:
            request = self.prepare(prompt, sampling_params, lora_request)
            return Results(request_id, request, self._engine.submit([request], place=place))

        try:
            if lora_request is not None or _is_heavy(prompt, sampling_params):
                with self._engine.reserved_place() as place:
                    results = await asyncio.to_thread(start, place)
            else:
                results = start()
            with results.stream as stream:
                claim.stream = stream
                if self._claims.get(request_id) is not claim:  # It was aborted while it was prepared.
                    stream.stop()
                while not results.is_finished:
                    results.gather(await anext(stream, None))
                    if results.is_finished:  # A reader that breaks at the last result closes this only later.
                        self._release(request_id, claim)
                    if result := results.take():
                        yield result
        finally:
            self._release(request_id, claim)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends these requests with the `finish_reason` "abort". One that has already ended is passed over."""
        for one in listed_ids(request_id):
            if (claim := self._claims.pop(one, None)) and claim.stream:
                claim.stream.stop()

    def prepare(
        self, prompt: Prompt | TokenizedPrompt, sampling_params: SamplingParams, lora_request: LoRARequest | None = None
    ) -> Request:
        """Tokenizes and checks a request for `submit`. It may take long, and any thread may call it."""
        with printable_errors():
            return self._frontend.prepare(prompt, sampling_params, lora_request)

    def submit(self, requests: Sequence[Request]) -> Stream:
        """Queues the requests as one client, and streams what each choice adds. `generate` and the server use it."""
        if not isinstance(requests, Sequence) or not all(isinstance(request, Request) for request in requests):
            raise ValueError("requests must be a list of what prepare returns")
        return self._engine.submit(requests)

    @property
    def errored(self) -> bool:
        """True after `shutdown`, and from a failure of the engine until a step next succeeds."""
        return self._loaded is None or self._engine.failure is not None

    async def check_health(self) -> None:
        """Raises while `errored` is true."""
        if (failure := self._engine.failure) is not None:
            raise RuntimeError(f"the engine failed: {failure}")

    def shutdown(self, **unsupported: object) -> None:
        """Fails the unfinished requests, and frees the model once their readers have seen that."""
        check_call_arguments("AsyncLLM.shutdown", unsupported)
        loaded, self._loaded = self._loaded, None
        if loaded:
            loaded.engine.close()

    def _release(self, request_id: str, claim: _Claim) -> None:
        if self._claims.get(request_id) is claim:  # The id may have been used again.
            del self._claims[request_id]


def _is_heavy(prompt: object, params: object) -> bool:
    """For arguments that have not been checked."""
    parts = prompt.values() if isinstance(prompt, Mapping) else [prompt]
    if any(isinstance(part, Sized) and len(part) > _MAX_INLINE_LENGTH for part in parts):
        return True
    return isinstance(params, SamplingParams) and (
        params.structured_outputs is not None or params.n not in range(_MAX_INLINE_CHOICES + 1)
    )
