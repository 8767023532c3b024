"""Groups of flags that several commands take."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from tenon import _native
from tenon._files import parse_json
from tenon._llm import LLM
from tenon._sampling import SamplingParams

_DEFAULT_MAX_TOKENS = 512

Model = Annotated[str, typer.Option(help="A Hugging Face folder or hub name.")]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    typer.Option(case_sensitive=False, help="Least severity of messages on stderr."),
]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer a flag for each field of each parameter that is a dataclass."""
    groups: dict[str, Any] = {}
    flags: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += inspect.signature(groups[name]).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    signature = inspect.Signature([flag.replace(kind=inspect.Parameter.KEYWORD_ONLY) for flag in flags])
    gather.__signature__ = signature  # type: ignore[attr-defined]
    gather.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return gather


def _engine(help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Engine")


def _sampling(help_text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Sampling", **limits)


@dataclass
class EngineFlags:
    """The arguments of `LLM`."""

    device: Annotated[str, _engine("auto, cpu, cuda (or nvidia) or metax.")] = "auto"
    dtype: Annotated[str, _engine("auto, float32, bfloat16 or float16.")] = "auto"
    max_model_len: Annotated[
        int | None, _engine("Most tokens in a prompt and its answer.", "--max-model-len", "--max-cache-len")
    ] = None
    max_num_seqs: Annotated[int, _engine("Most sequences in a step.", "--max-num-seqs", "--max-batch-size")] = 256
    max_num_batched_tokens: Annotated[int | None, _engine("Most tokens in a step.")] = None
    block_size: Annotated[int | None, _engine("Tokens in a page of the KV cache; a multiple of 16.")] = None
    num_kv_blocks: Annotated[int | None, _engine("Pages in the KV cache.", "--num-kv-blocks", "--num-blocks")] = None
    gpu_memory_utilization: Annotated[float, _engine("Share of the GPU's memory to use.")] = 0.9
    enable_prefix_caching: Annotated[
        bool,
        _engine(
            "Reuse the keys and values of a prompt's start.",
            "--enable-prefix-caching/--disable-prefix-caching",
            " /--no-enable-prefix-caching",
        ),
    ] = True
    tensor_parallel_size: Annotated[
        int, _engine("Devices that share the model, each with a process.", "--tensor-parallel-size", "--tp")
    ] = 1
    skip_tokenizer_init: Annotated[bool, _engine("Take and give token ids only.", "--skip-tokenizer-init")] = False
    load_format: Annotated[str, _engine("auto, or dummy for seeded random weights.")] = "auto"
    seed: Annotated[int, _engine("Seeds sampling and dummy weights.")] = 0
    ops: Annotated[str | None, _engine("An ops.json that chooses providers.")] = None
    plugins: Annotated[list[str] | None, _engine("A .py or .so file of providers. May be repeated.", "--plugin")] = None
    trace: Annotated[str | None, _engine("Write each call and its time to a file for Perfetto.")] = None
    strict: Annotated[bool, _engine("Refuse to fall back to the reference implementation.", "--strict")] = False
    deterministic: Annotated[bool, _engine("Use only batch-invariant kernels.", "--deterministic")] = False
    enforce_eager: Annotated[bool, _engine("Capture no CUDA graphs.", "--enforce-eager")] = False
    hf_overrides: Annotated[str | None, _engine("A JSON object that is merged over config.json.")] = None
    revision: Annotated[str | None, _engine("A branch, tag or commit on the hub.")] = None
    download_dir: Annotated[str | None, _engine("A folder to use as the hub's cache.")] = None
    tokenizer: Annotated[str | None, _engine("Another folder or hub name for the tokenizer.")] = None
    trust_remote_code: Annotated[
        bool, _engine("Changes nothing: Tenon never runs a checkpoint's code.", "--trust-remote-code")
    ] = False

    def follow(self, model: str) -> None:
        """Under mpirun, only rank 0 returns from this, and so reads input or takes a port."""
        if self.tensor_parallel_size > 1 and _native.launched_rank():
            self.load(model)

    def load(self, model: str) -> LLM:
        overrides = None if self.hf_overrides is None else parse_json(self.hf_overrides, "--hf-overrides")
        arguments: dict[str, Any] = vars(self) | {"hf_overrides": overrides}
        return LLM(model, **arguments)


@dataclass
class SamplingFlags:
    """The common fields of `SamplingParams`."""

    max_tokens: Annotated[
        int | None, _sampling("The checkpoint's limit by default, or 512.", "--max-new-tokens", "--max-tokens", min=1)
    ] = None
    min_tokens: Annotated[int, _sampling("Do not end before this many.")] = 0
    ignore_eos: Annotated[bool, _sampling("Go on past the end token.", "--ignore-eos")] = False
    stop: Annotated[list[str] | None, _sampling("End the answer at this text. May be repeated.")] = None
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None
    top_k: Annotated[int | None, _sampling("Draw from this many likeliest tokens. 1 is greedy.")] = None
    top_p: Annotated[float | None, _sampling("Draw from the likeliest tokens that hold this much probability.")] = None
    min_p: Annotated[float | None, _sampling("Leave out tokens below this share of the likeliest.")] = None
    repetition_penalty: Annotated[float | None, _sampling("Above 1 discourages tokens already seen.")] = None
    presence_penalty: Annotated[float, _sampling("Taken from the logit of a token in the answer.")] = 0.0
    frequency_penalty: Annotated[float, _sampling("The same, for each time that it is there.")] = 0.0

    def __post_init__(self) -> None:
        SamplingParams(**vars(self))  # Refuses a bad value before the model is loaded.

    def params(self, llm: LLM) -> SamplingParams:
        default = max(llm._frontend.defaults.max_tokens or _DEFAULT_MAX_TOKENS, self.min_tokens)
        return dataclasses.replace(SamplingParams(**vars(self)), max_tokens=self.max_tokens or default)


@dataclass
class TemplateFlags:
    no_think: Annotated[bool, typer.Option("--no-think", help="Turn Qwen3's thinking off.")] = False
    chat_template_kwargs: Annotated[
        str | None, typer.Option(help="A JSON object of variables for the chat template.")
    ] = None

    def variables(self) -> dict[str, Any]:
        given = parse_json(self.chat_template_kwargs or "{}", "--chat-template-kwargs")
        return given | ({"enable_thinking": False} if self.no_think else {})
