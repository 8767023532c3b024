"""The one table of engine options. Each is an argument of the library, and a flag of the commands that load a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from tenon import _native
from tenon._arguments import Selection, assign, assign_selection, json_object
from tenon._speculation import native_speculation

FilePath = str | os.PathLike[str]

DETERMINISTIC_HELP = "Use only batch-invariant kernels. On by default where they are also the fastest."
KV_CACHE_DTYPE_HELP = "auto, or fp8 for a KV cache of one byte a value."
QUANTIZATION_HELP = "fp8 quantises plain weights as they load. A quantised checkpoint needs no option."

# vLLM's names for other readers of the same files.
_SAME_FORMATS = {"hf": "auto"} | dict.fromkeys(["fastsafetensors", "instanttensor", "runai_streamer"], "safetensors")


class Size:
    """The kind of a flag whose number may be written as 8k or 8K."""


class Flag:
    """How a command shows an option: its help, its spellings if they are not just its name, and its type there."""

    def __init__(self, help_text: str, *spellings: str, kind: object = None) -> None:
        self.help_text = help_text
        self.spellings = spellings
        self.kind = kind


@dataclass(kw_only=True)
class EngineOptions:
    device: Annotated[str, Flag("auto, cpu, cuda (or nvidia) or metax.")] = "auto"
    dtype: Annotated[str, Flag("auto, float32, bfloat16 or float16.")] = "auto"
    max_model_len: Annotated[
        int | None,
        Flag("Most tokens in a prompt and its answer, or auto.", "--max-model-len", "--max-cache-len", kind=Size),
    ] = None
    max_num_seqs: Annotated[int, Flag("Most sequences in a step.", "--max-num-seqs", "--max-batch-size")] = 256
    max_num_batched_tokens: Annotated[int | None, Flag("Most tokens in a step.", kind=Size)] = None
    block_size: Annotated[int | None, Flag("Tokens in a page of the KV cache; a multiple of 16.")] = None
    num_kv_blocks: Annotated[int | None, Flag("Pages in the KV cache.", "--num-kv-blocks", "--num-blocks")] = None
    num_gpu_blocks_override: Annotated[int | None, Flag("vLLM's name for --num-kv-blocks.")] = None
    gpu_memory_utilization: Annotated[float, Flag("Share of the GPU's memory to use.")] = 0.9
    enable_prefix_caching: Annotated[
        bool | None,
        Flag(
            "Reuse the keys and values of a prompt's start. On by default.",
            "--enable-prefix-caching/--disable-prefix-caching",
            " /--no-enable-prefix-caching",
        ),
    ] = None
    tensor_parallel_size: Annotated[
        int, Flag("Devices that share the model, each with a process.", "--tensor-parallel-size", "--tp")
    ] = 1
    skip_tokenizer_init: Annotated[bool, Flag("Take and give token ids only.")] = False
    load_format: Annotated[str, Flag("auto, or dummy for seeded random weights.")] = "auto"
    kv_cache_dtype: Annotated[str, Flag(KV_CACHE_DTYPE_HELP)] = "auto"
    quantization: Annotated[str | None, Flag(QUANTIZATION_HELP)] = None
    seed: Annotated[int | None, Flag("Seeds sampling and dummy weights. Without it, each run draws afresh.")] = None
    ops: Annotated[Selection, Flag("An ops.json that chooses providers.", kind=str)] = None
    plugins: Annotated[
        Sequence[FilePath] | None, Flag("A .py or .so file of providers. May be repeated.", "--plugin", kind=list[str])
    ] = None
    trace: Annotated[FilePath | None, Flag("Write each call and its time to a file for Perfetto.", kind=str)] = None
    strict: Annotated[bool, Flag("Refuse to fall back to the reference implementation.")] = False
    deterministic: Annotated[bool | None, Flag(DETERMINISTIC_HELP, "--deterministic/--no-deterministic")] = None
    enforce_eager: Annotated[bool | None, Flag("Capture no CUDA graphs.", kind=bool)] = False
    speculative_config: Annotated[
        Mapping[str, Any] | None, Flag("A JSON object that says how tokens are drafted.", kind=dict)
    ] = None
    enable_lora: Annotated[bool, Flag("Let requests name LoRA adapters.")] = False
    max_loras: Annotated[int, Flag("Most adapters in a step.")] = 1
    max_lora_rank: Annotated[int, Flag("The greatest rank of an adapter.")] = 16
    max_cpu_loras: Annotated[int | None, Flag("Adapters that stay in the host's memory; 16 by default.")] = None
    hf_overrides: Annotated[
        Mapping[str, Any] | None, Flag("A JSON object that is merged over config.json.", kind=dict)
    ] = None
    rope_scaling: Annotated[
        Mapping[str, Any] | None, Flag("A JSON object that replaces config.json's rope_scaling.", kind=dict)
    ] = None
    generation_config: Annotated[
        FilePath, Flag("The sampling defaults: auto for the checkpoint's, vllm for none, or a folder.", kind=str)
    ] = "auto"
    override_generation_config: Annotated[
        Mapping[str, Any] | None, Flag("A JSON object that is merged over the sampling defaults.", kind=dict)
    ] = None
    revision: Annotated[str | None, Flag("A branch, tag or commit on the hub.")] = None
    download_dir: Annotated[FilePath | None, Flag("A folder to use as the hub's cache.", kind=str)] = None
    hf_token: Annotated[str | bool | None, Flag("A token for the hub; else HF_TOKEN.", kind=str)] = field(
        default=None, repr=False
    )
    tokenizer: Annotated[FilePath | None, Flag("Another folder or hub name for the tokenizer.", kind=str)] = None
    trust_remote_code: Annotated[bool, Flag("Changes nothing: Tenon never runs a checkpoint's code.")] = False

    def __post_init__(self) -> None:
        if self.seed == -1:  # As in SamplingParams.
            self.seed = None
        if self.max_model_len == -1:  # As in vLLM, the longest that fits.
            self.max_model_len = None
        if self.num_kv_blocks is None:
            self.num_kv_blocks = self.num_gpu_blocks_override
        elif self.num_gpu_blocks_override not in (None, self.num_kv_blocks):
            raise ValueError("num_gpu_blocks_override is another name for num_kv_blocks, so give only one")
        if isinstance(self.load_format, str):
            self.load_format = _SAME_FORMATS.get(self.load_format, self.load_format)

    def to_native(self) -> _native.EngineOptions:
        """An option reaches the native one of its name. None leaves that at its default."""
        native = _native.EngineOptions()
        values = {row.name: getattr(self, row.name) for row in fields(self) if hasattr(native, row.name)}
        assign_selection(native, values.pop("ops"))
        values["dtype"] = str(self.dtype).removeprefix("torch.")
        values["speculative_config"] = native_speculation(self.speculative_config)
        values["hf_overrides"] = json_object("hf_overrides", self.hf_overrides)
        if json_object("rope_scaling", self.rope_scaling):
            overrides = {**(self.hf_overrides or {}), "rope_scaling": dict(self.rope_scaling or {})}
            values["hf_overrides"] = json_object("hf_overrides", overrides)
        if self.trace == "":
            raise ValueError("the trace cannot be written: its name is empty")
        assign(native, **{name: value for name, value in values.items() if value is not None})
        if (kept := self.max_cpu_loras) is not None and not (isinstance(kept, int) and kept >= native.max_loras):
            raise ValueError(f"max_cpu_loras must be a whole number, and at least max_loras, got {kept!r}")
        return native

    def plugin_paths(self) -> list[FilePath]:
        return [self.plugins] if isinstance(self.plugins, str | os.PathLike) else list(self.plugins or [])
