"""The offline engine."""

import importlib.util
import logging
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from tqdm import tqdm

from tenon import _native
from tenon._arguments import Selection, assign, assign_selection, json_object, refuse_unsupported
from tenon._chat_template import Message
from tenon._engine import Engine
from tenon._frontend import Frontend, Prompt
from tenon._hub import find_model
from tenon._outputs import RequestOutput
from tenon._providers import PluginPath, load_plugins_for_model
from tenon._ranks import take_share_of_machine
from tenon._sampling import GenerationDefaults, SamplingParams
from tenon._tokenizer import Tokenizer
from tenon._vllm_arguments import check_vllm_arguments

_SECONDS_BEFORE_PROGRESS = 1.0
_Input = TypeVar("_Input")


class LLM:
    """A loaded model. `model` is a Hugging Face folder or hub name; docs/usage.md describes the rest."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int | None = None,
        block_size: int | None = None,
        num_kv_blocks: int | None = None,
        gpu_memory_utilization: float = 0.9,
        enable_prefix_caching: bool | None = None,
        tensor_parallel_size: int = 1,
        skip_tokenizer_init: bool = False,
        load_format: str = "auto",
        seed: int | None = 0,
        ops: Selection = None,
        plugins: Sequence[str | os.PathLike[str]] | None = None,
        trace: str | os.PathLike[str] | None = None,
        strict: bool = False,
        deterministic: bool = False,
        enforce_eager: bool | None = False,
        hf_overrides: Mapping[str, Any] | None = None,
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        tokenizer: str | os.PathLike[str] | None = None,
        trust_remote_code: bool = False,  # Tenon never runs a checkpoint's code, trusted or not.
        **vllm_arguments: object,
    ) -> None:
        check_vllm_arguments(vllm_arguments)
        options = assign(
            _native.EngineOptions(),
            device=device,
            dtype=str(dtype).removeprefix("torch."),
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            block_size=block_size,
            num_kv_blocks=num_kv_blocks,
            gpu_memory_utilization=gpu_memory_utilization,
            tensor_parallel_size=tensor_parallel_size,
            load_format=load_format,
            seed=secrets.randbits(64) if seed is None else seed,
            strict=strict,
            deterministic=deterministic,
            enable_prefix_caching=True if enable_prefix_caching is None else enable_prefix_caching,
            enforce_eager=False if enforce_eager is None else enforce_eager,
            hf_overrides=json_object("hf_overrides", hf_overrides),
            on_warning=logging.getLogger("tenon").warning,
        )
        assign_selection(options, ops)
        is_rank = options.tensor_parallel_size > 1 and _native.launched_rank() is not None
        if is_rank:
            take_share_of_machine()
        plugin_paths = [plugins] if isinstance(plugins, str | os.PathLike) else list(plugins or [])
        load_plugins_for_model(plugin_paths, ops)
        if trace is not None:
            assign(options, trace=trace or os.curdir)  # An empty name is refused, not taken for no trace.
        find = partial(find_model, download_dir=download_dir, hf_overrides=options.hf_overrides)
        options.model = folder = find(
            model, weights=load_format != "dummy", tokenizer=not skip_tokenizer_init, revision=revision
        )
        self._config = _native.check_config(folder, options.hf_overrides, options.tensor_parallel_size)
        if is_rank and _native.follow(options):
            raise SystemExit(0)  # The rest of the program is rank 0's.
        text_folder = folder if tokenizer in (None, model) else find(tokenizer, weights=False, tokenizer=True)
        text_codec = None if skip_tokenizer_init else Tokenizer(text_folder)
        self._text_folder = None if skip_tokenizer_init else text_folder
        defaults = GenerationDefaults(folder)
        self._engine = _load(options, plugin_paths)
        self._frontend = Frontend(self._engine, text_codec, defaults)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        **unsupported: object,
    ) -> list[RequestOutput]:
        """Completes each prompt, which is text or `{"prompt_token_ids": [...]}`. Results keep the prompts' order."""
        refuse_unsupported("LLM.generate", [name for name, value in unsupported.items() if value is not None])
        batch: Sequence[Any] = prompts if isinstance(prompts, list | tuple) else [prompts]
        return self._run(batch, lambda prompt: prompt, sampling_params, use_tqdm=use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **unsupported: object,
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of a list of them, through the chat template."""
        refuse_unsupported("LLM.chat", [name for name, value in unsupported.items() if value is not None])
        is_batch = isinstance(messages, list | tuple) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        batch: Sequence[Any] = messages if is_batch else [messages]
        render = partial(
            self._frontend.chat_prompt,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._run(batch, render, sampling_params, use_tqdm=use_tqdm)

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer as a Transformers object, as in vLLM. Tenon itself does not use that."""
        if self._text_folder is None:
            raise ValueError("get_tokenizer needs the tokenizer, but skip_tokenizer_init is set")
        if importlib.util.find_spec("transformers") is None:
            raise ValueError("get_tokenizer returns a Transformers tokenizer: pip install transformers")
        transformers = importlib.import_module("transformers")
        return transformers.AutoTokenizer.from_pretrained(self._text_folder, trust_remote_code=False)

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings of the checkpoint's generation_config.json."""
        defaults = self._frontend.defaults
        return defaults.fill(SamplingParams(max_tokens=defaults.max_tokens or SamplingParams.max_tokens))

    def _run(
        self,
        inputs: Sequence[_Input],
        to_prompt: Callable[[_Input], Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        *,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        params = [sampling_params] * len(inputs) if isinstance(sampling_params, SamplingParams) else sampling_params
        if not isinstance(params, Sequence) or not all(isinstance(entry, SamplingParams) for entry in params):
            raise ValueError("sampling_params must be a SamplingParams or a list of them")
        if len(params) != len(inputs):
            raise ValueError(f"there are {len(inputs)} prompts, but {len(params)} sampling_params")
        requests = []
        for index, (entry, settings) in enumerate(zip(inputs, params, strict=True)):
            try:
                requests.append(self._frontend.prepare(to_prompt(entry), settings))
            except ValueError as error:
                raise ValueError(f"prompt {index}: {error}" if len(inputs) > 1 else str(error)) from None

        results = [request.empty_result() for request in requests]
        with (
            self._engine.submit(requests) as stream,
            tqdm(total=len(requests), desc="Generating", unit="prompt", disable=not use_tqdm) as progress,
        ):
            for update in stream:
                update.add_to(results[update.request_index])
                if results[update.request_index].finished:
                    progress.update()
        return results


def _load(options: _native.EngineOptions, plugins: Sequence[PluginPath]) -> Engine:
    # A bar only on a terminal, and only once the load has proved slow.
    with tqdm(desc="Loading", unit="B", unit_scale=True, delay=_SECONDS_BEFORE_PROGRESS, disable=None) as bar:

        def show(loaded_bytes: int, total_bytes: int) -> None:
            bar.total = total_bytes
            bar.update(loaded_bytes - bar.n)

        options.on_load_progress = show
        return Engine(options, plugins)
