"""The methods that change a loaded model between rollouts. `AsyncLLM` has them as coroutines."""

import asyncio
import operator
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

from tenon import _native
from tenon._engine.engine import Engine
from tenon._engine.line import Change
from tenon._library.base import ModelOwner
from tenon._lora_request import LoRARequest
from tenon._text.printable import printable_errors
from tenon._vllm_arguments import check_call_arguments

NamedTensors = Iterable[tuple[str, Any]] | Mapping[str, Any]
_TAGS = ["weights", "kv_cache"]
_TIED = ("embed_tokens.weight", "lm_head.weight")
# The worker must get changes in the order of their places, since each waits for those before it.
_queueing = threading.Lock()


class Controls(ModelOwner):
    def _change(self, make: Callable[[Change], None], *, is_sleep: bool = False) -> None:
        _make_and_withdraw(self._engine, self._engine.announce(is_sleep=is_sleep), make)

    @printable_errors()
    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Takes pairs of a name in the checkpoint and a DLPack tensor. Running requests end under the old weights."""
        self._change(partial(self._engine.update_weights, _listed_pairs(named_tensors, self._engine.has_tied_head)))

    def sleep(self, level: int = 1, **unsupported: object) -> None:
        """Frees the device's memory, once running requests have ended. Level 2 discards the trainable weights."""
        self._change(partial(self._engine.sleep, _checked_level(level, unsupported)), is_sleep=True)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Takes back the memory of "weights", of "kv_cache", or by default of both."""
        tags = _TAGS if tags is None else tags
        if not isinstance(tags, list | tuple) or not all(tag in _TAGS for tag in tags):
            raise ValueError(f"tags must be a list of {' and '.join(_TAGS)}, got {tags!r}")
        self._engine.wake_up(weights="weights" in tags, cache="kv_cache" in tags)

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping()

    def reset_prefix_cache(self, **unsupported: object) -> bool:
        """Later prompts are computed in full. It always succeeds, and so returns True."""
        check_call_arguments("reset_prefix_cache", unsupported)
        self._engine.reset_prefix_cache()
        return True

    @printable_errors()
    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads an adapter now, and not with its first request."""
        self._frontend.adapters.load(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Returns whether it had been read. Its unfinished requests go on."""
        return self._frontend.adapters.remove(operator.index(lora_id))

    def list_loras(self) -> set[int]:
        return self._frontend.adapters.ids()


class AsyncControls(ModelOwner):
    """Each waits on another thread, so that the event loop goes on reading the requests that must end first."""

    @property
    def _blocking(self) -> Controls:
        return Controls._wrap(self._model)

    @cached_property
    def _in_order(self) -> ThreadPoolExecutor:
        """One thread, so that a `wake_up` cannot overtake its `sleep`. An asyncio lock would serve only one loop."""
        return ThreadPoolExecutor(1, "tenon-changes")

    async def _change(self, make: Callable[[Change], None], *, is_sleep: bool = False) -> None:
        """A change that is cancelled is dropped, or else finished, before the cancellation goes on."""
        engine = self._engine
        with _queueing:
            change = engine.announce(is_sleep=is_sleep)
            queued = self._in_order.submit(_make_and_withdraw, engine, change, printable_errors()(make))
        running = asyncio.wrap_future(queued)
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            change.is_cancelled = True
            if queued.cancel():
                engine.withdraw(change)
            await asyncio.gather(running, return_exceptions=True)
            raise

    async def update_weights(self, named_tensors: NamedTensors) -> None:
        pairs = _listed_pairs(named_tensors, self._engine.has_tied_head)
        await self._change(partial(self._engine.update_weights, pairs))

    async def sleep(self, level: int = 1, **unsupported: object) -> None:
        await self._change(partial(self._engine.sleep, _checked_level(level, unsupported)), is_sleep=True)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await self._change(lambda _change: self._blocking.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return await asyncio.to_thread(self._blocking.is_sleeping)

    async def reset_prefix_cache(self, **unsupported: object) -> bool:
        return await asyncio.to_thread(self._blocking.reset_prefix_cache, **unsupported)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await asyncio.to_thread(self._blocking.add_lora, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return await asyncio.to_thread(self._blocking.remove_lora, lora_id)

    async def list_loras(self) -> set[int]:
        return await asyncio.to_thread(self._blocking.list_loras)


def _make_and_withdraw(engine: Engine, change: Change, make: Callable[[Change], None]) -> None:
    try:
        make(change)
    finally:
        engine.withdraw(change)


def _checked_level(level: int, unsupported: Mapping[str, object]) -> int:
    check_call_arguments("sleep", unsupported)
    if level not in (1, 2):
        raise ValueError(f"level must be 1 or 2, got {level!r}")
    return int(level)


@printable_errors()
def _listed_pairs(named_tensors: NamedTensors, has_tied_head: bool) -> list[tuple[str, object]]:
    """On the caller's thread, since that has the stream which writes the tensors."""
    wanted = "update_weights takes pairs of a name and a tensor that supports DLPack"
    if not isinstance(named_tensors, Iterable):
        raise ValueError(f"{wanted}, got {type(named_tensors).__name__}")
    pairs = []
    for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
        match pair:
            case (str(name), tensor) if hasattr(tensor, "__dlpack__"):
                # PyTorch exports no tensor that records gradients.
                pairs.append((name, tensor.detach() if getattr(tensor, "requires_grad", False) else tensor))
            case (str(name), other):
                raise ValueError(f"{wanted}, but {name} is {type(other).__name__}")
            case _:
                raise ValueError(f"{wanted}, but one is {type(pair).__name__}")
    # A generator that refills one buffer has overwritten its earlier tensors by now. Only a tied head may share memory.
    owners: dict[int, str] = {}
    for name, tensor in pairs:
        owner = owners.setdefault(_address_of_values(name, tensor), name)
        if owner != name and not (has_tied_head and owner.endswith(_TIED) and name.endswith(_TIED)):
            raise ValueError(f"update_weights: {owner} and {name} share their memory; give each its own copy")
    return pairs


def _address_of_values(name: str, tensor: Any) -> int:
    """Waits until they have been written."""
    try:
        address = _native.await_tensor(name, tensor)
    except (BufferError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]  # PyTorch adds its C++ stack.
        raise ValueError(f"update_weights: {name} cannot be read through DLPack: {reason}") from None
    # A PyTorch view whose storage has been freed still adds its offset to the null address.
    offset = tensor.storage_offset() * tensor.element_size() if hasattr(tensor, "storage_offset") else 0
    if address == offset:
        raise ValueError(
            f"update_weights: {name} has no values in memory, as when it is sharded or its storage has been freed; "
            "give the whole tensor, and keep it until the call returns"
        )
    return address
