"""The offline engine."""

import logging
import os
import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NoReturn

from tqdm import tqdm

from tenon import _native
from tenon._arguments import Selection, assign, assign_selection, refuse_unsupported, token_ids
from tenon._hub import find_model
from tenon._outputs import RequestOutput
from tenon._request import Request
from tenon._sampling import GenerationDefaults, SamplingParams
from tenon._tokenizer import Tokenizer

Prompt = str | Mapping[str, Any]

# The engine steps this long without Python. It bounds the lag of streamed text and of Ctrl-C.
_SECONDS_BETWEEN_UPDATES = 0.02
_SECONDS_BEFORE_PROGRESS = 1.0


class LLM:
    """A model on one device. `model` is a Hugging Face folder or hub name; docs/usage.md describes the rest."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int | None = None,
        block_size: int = 16,
        num_kv_blocks: int | None = None,
        gpu_memory_utilization: float = 0.9,
        enable_prefix_caching: bool | None = None,
        tensor_parallel_size: int = 1,
        skip_tokenizer_init: bool = False,
        load_format: str = "auto",
        seed: int | None = 0,
        ops: Selection = None,
        trace: str | os.PathLike[str] | None = None,
        strict: bool = False,
        deterministic: bool = False,
        **unsupported: NoReturn,
    ) -> None:
        refuse_unsupported("LLM", unsupported)
        if enable_prefix_caching:
            raise ValueError("enable_prefix_caching is not supported: Tenon has no prefix cache")
        if tensor_parallel_size != 1:
            raise ValueError(f"tensor_parallel_size={tensor_parallel_size} is not supported: Tenon runs on one device")
        options = assign(
            _native.EngineOptions(),
            device=device,
            dtype=dtype,
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            num_kv_blocks=num_kv_blocks,
            gpu_memory_utilization=gpu_memory_utilization,
            load_format=load_format,
            seed=0 if seed is None else seed,
            strict=strict,
            deterministic=deterministic,
            on_warning=logging.getLogger("tenon").warning,
        )
        assign_selection(options, ops)
        if trace is not None:
            assign(options, trace=trace or os.curdir)  # An empty name is refused, not taken for no trace.
        options.model = folder = find_model(model, weights=load_format != "dummy", tokenizer=not skip_tokenizer_init)
        _native.check_config(folder)
        self._tokenizer = None if skip_tokenizer_init else Tokenizer(folder)
        self._defaults = GenerationDefaults(folder)
        self._engine = _load(options)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Completes each prompt, which is text or `{"prompt_token_ids": [...]}`. Results keep the prompts' order."""
        prompts = prompts if isinstance(prompts, list | tuple) else [prompts]  # type: ignore[list-item]
        if sampling_params is None:
            sampling_params = SamplingParams(max_tokens=self._defaults.max_tokens or SamplingParams.max_tokens)
        params = [sampling_params] * len(prompts) if isinstance(sampling_params, SamplingParams) else sampling_params
        if not isinstance(params, Sequence) or not all(isinstance(entry, SamplingParams) for entry in params):
            raise ValueError("sampling_params must be a SamplingParams or a list of them")
        if len(params) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts, but {len(params)} sampling_params")

        results: list[RequestOutput] = []
        progress = tqdm(total=len(prompts), desc="Generating", unit="prompt", disable=not use_tqdm)
        with progress, closing(self._stream(prompts, params)) as updates:
            for results, num_finished in updates:  # noqa: B007
                progress.update(num_finished)
        return results

    def _stream(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams]
    ) -> Generator[tuple[list[RequestOutput], int], None, None]:
        """Yields the growing results, and how many have just ended. Closing it drops what has not."""
        running: dict[int, Request] = {}
        with self._lock:
            try:
                for index, (prompt, settings) in enumerate(zip(prompts, params, strict=True)):
                    try:
                        self._add(prompt, settings, running)
                    except ValueError as error:
                        raise ValueError(f"prompt {index}: {error}" if len(prompts) > 1 else str(error)) from None
                results = [request.result for request in running.values()]
                while running:
                    yield results, self._advance(running)
            finally:
                self._engine.abort_all_requests()

    def _advance(self, running: dict[int, Request]) -> int:
        tokens = self._engine.advance(_SECONDS_BETWEEN_UPDATES)
        for token in tokens:
            running[token.request_id].add(token)
        num_running = len(running)
        for request_id in {token.request_id for token in tokens}:
            running[request_id].update_text()
            if running[request_id].result.finished:
                del running[request_id]
        return num_running - len(running)

    def _add(self, prompt: Prompt, params: SamplingParams, running: dict[int, Request]) -> None:
        self._defaults.check(params)
        text, ids = self._tokenize(prompt)
        stop_ids = token_ids("stop_token_ids", [] if params.stop_token_ids is None else params.stop_token_ids)
        if self._tokenizer and self._tokenizer.eos_token_id is not None and not params.ignore_eos:
            stop_ids.append(self._tokenizer.eos_token_id)
        settings = assign(
            _native.SamplingParams(),
            max_tokens=params.max_tokens,
            ignore_eos=params.ignore_eos,
            stop_token_ids=stop_ids,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )
        request_id = self._engine.add_request(ids, settings)
        running[request_id] = Request(request_id, text, ids, params, self._tokenizer)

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
        if self._tokenizer is None:
            raise ValueError("a text prompt needs the tokenizer, but skip_tokenizer_init is set")
        return text, self._tokenizer.encode(text, add_special_tokens=True)


def _load(options: _native.EngineOptions) -> _native.Engine:
    # A bar only on a terminal, and only once the load has proved slow.
    with tqdm(desc="Loading", unit="B", unit_scale=True, delay=_SECONDS_BEFORE_PROGRESS, disable=None) as bar:

        def show(loaded_bytes: int, total_bytes: int) -> None:
            bar.total = total_bytes
            bar.update(loaded_bytes - bar.n)

        options.on_load_progress = show
        return _native.Engine(options)
