"""`tenon generate`."""

import json
import logging
import sys
import time
from contextlib import closing
from typing import Annotated, Any, Literal

import typer

from tenon._cli.foreign_flags import check_extra_arguments
from tenon._llm import LLM, Prompt
from tenon._outputs import RequestOutput
from tenon._sampling import SamplingParams, is_greedy

_DEFAULT_MAX_TOKENS = 512
_MAX_BATCH_SIZE = 65536
_log = logging.getLogger("tenon")


def _engine(help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Engine")


def _infinilm(help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text, rich_help_panel="Accepted from InfiniLM")


def generate(
    context: typer.Context,
    model: Annotated[str, typer.Option(help="A Hugging Face folder or hub name.")],
    prompt: Annotated[str, typer.Option(help="The user's message, or - to read it from stdin.")] = "How are you",
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")] = False,
    no_think: Annotated[bool, typer.Option("--no-think", help="Turn Qwen3's thinking off.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print each result as a line of JSON.")] = False,
    max_tokens: Annotated[
        int | None,
        typer.Option("--max-new-tokens", "--max-tokens", min=1, help="The checkpoint's limit by default, or 512."),
    ] = None,
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on past the end token.")] = False,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy, which is all that Tenon does.")] = None,
    top_k: Annotated[int | None, typer.Option(help="1 is greedy.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Only matters to random sampling.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=_MAX_BATCH_SIZE, help="Copies of the prompt to run.")] = 1,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"],
        typer.Option(case_sensitive=False, help="Least severity of messages on stderr."),
    ] = "info",
    device: Annotated[str, _engine("auto, cpu, cuda (or nvidia) or metax.")] = "auto",
    dtype: Annotated[str, _engine("auto, float32, bfloat16 or float16.")] = "auto",
    max_model_len: Annotated[
        int | None, _engine("Most tokens in a prompt and its answer.", "--max-model-len", "--max-cache-len")
    ] = None,
    max_num_seqs: Annotated[int, _engine("Most sequences in a step.", "--max-num-seqs", "--max-batch-size")] = 256,
    max_num_batched_tokens: Annotated[int | None, _engine("Most tokens in a step.")] = None,
    block_size: Annotated[int, _engine("Tokens in a page of the KV cache; a multiple of 16.")] = 16,
    num_kv_blocks: Annotated[int | None, _engine("Pages in the KV cache.", "--num-kv-blocks", "--num-blocks")] = None,
    gpu_memory_utilization: Annotated[float, _engine("Share of the GPU's memory to use.")] = 0.9,
    enable_prefix_caching: Annotated[
        bool,
        _engine(
            "Tenon has no prefix cache.",
            "--enable-prefix-caching/--disable-prefix-caching",
            " /--no-enable-prefix-caching",
        ),
    ] = False,
    tensor_parallel_size: Annotated[int, _engine("Must be 1.", "--tensor-parallel-size", "--tp")] = 1,
    skip_tokenizer_init: Annotated[
        bool, _engine("Take and print token ids, separated by spaces.", "--skip-tokenizer-init")
    ] = False,
    load_format: Annotated[str, _engine("auto, or dummy for seeded random weights.")] = "auto",
    seed: Annotated[int, _engine("Seeds dummy weights.")] = 0,
    ops: Annotated[str | None, _engine("An ops.json that chooses providers.")] = None,
    trace: Annotated[str | None, _engine("Write each call and its time to a file for Perfetto.")] = None,
    strict: Annotated[bool, _engine("Refuse to fall back to the reference implementation.", "--strict")] = False,
    deterministic: Annotated[bool, _engine("Use only batch-invariant kernels.", "--deterministic")] = False,
    skip_load: Annotated[bool, _infinilm("The same as --load-format=dummy.", "--skip-load")] = False,
    _paged: Annotated[bool, _infinilm("The KV cache is always paged.", "--enable-paged-attn")] = False,
    _graph: Annotated[bool, _infinilm("Decode steps always replay a recording.", "--enable-graph")] = False,
    _attention: Annotated[
        Literal["default", "paged-attn", "flash-attn"],
        _infinilm("Each means the two canonical attention operators.", "--attn"),
    ] = "default",
) -> None:
    """Stream a model's answer to one prompt."""
    check_extra_arguments(context.args, [flag for option in context.command.params for flag in option.opts])
    _log_to_stderr(log_level)
    params = SamplingParams(temperature=temperature, top_k=top_k, top_p=top_p, ignore_eos=ignore_eos)
    is_greedy(params)  # Refuses random sampling before the model is loaded.
    if no_think and (raw or skip_tokenizer_init):
        raise ValueError("--no-think works through the chat template, which --raw and --skip-tokenizer-init leave out")
    if skip_load and load_format not in ("auto", "dummy"):
        raise ValueError(f"--skip-load contradicts --load-format={load_format}")
    if sys.stdout is None:
        raise ValueError("standard output is closed")
    if prompt == "-":
        prompt = sys.stdin.read() if sys.stdin else ""

    llm = LLM(
        model,
        device=device,
        dtype=dtype,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        block_size=block_size,
        num_kv_blocks=num_kv_blocks,
        gpu_memory_utilization=gpu_memory_utilization,
        enable_prefix_caching=enable_prefix_caching,
        tensor_parallel_size=tensor_parallel_size,
        skip_tokenizer_init=skip_tokenizer_init,
        load_format="dummy" if skip_load else load_format,
        seed=seed,
        ops=ops,
        trace=trace,
        strict=strict,
        deterministic=deterministic,
    )
    params.max_tokens = max_tokens or llm._defaults.max_tokens or _DEFAULT_MAX_TOKENS
    prompts = [_build_prompt(llm, prompt, raw=raw, think=not no_think)] * batch_size
    speed = _answer(llm, prompts, params, as_json=as_json)
    if getattr(context.get_parameter_source("prompt"), "name", None) == "DEFAULT":
        _log.info("That answers the default prompt, %r. Give one with --prompt, or --prompt - for stdin.", prompt)
    _log.info("%s (%s, %s)", speed, llm._engine.device, llm._engine.dtype)


def _log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_label)
    handler.setFormatter(logging.Formatter("%(label)s%(message)s"))
    _log.addHandler(handler)
    _log.setLevel(level.upper())


def _label(record: logging.LogRecord) -> bool:
    record.label = "tenon: warning: " if record.levelno >= logging.WARNING else ""
    return True


def _build_prompt(llm: LLM, text: str, *, raw: bool, think: bool) -> Prompt:
    if llm._tokenizer is None:
        words = text.replace(",", " ").split()
        if not all(word.isdecimal() for word in words):
            raise ValueError("with --skip-tokenizer-init, --prompt must be token ids, such as '1 2 3'")
        return {"prompt_token_ids": [int(word) for word in words]}
    if raw:
        return text
    template = llm._tokenizer.chat_template
    if template is None:
        raise ValueError("the checkpoint has no chat template; pass --raw to continue the prompt as it is")
    if not think and "enable_thinking" not in template.variables:
        _log.warning("--no-think has no effect: this chat template has no enable_thinking switch")
    rendered = template.render([{"role": "user", "content": text}], **({} if think else {"enable_thinking": False}))
    # The template writes the start token itself.
    return {"prompt_token_ids": llm._tokenizer.encode(rendered, add_special_tokens=False)}


def _answer(llm: LLM, prompts: list[Prompt], params: SamplingParams, *, as_json: bool) -> str:
    """Streams the first answer, then prints the others. Returns a line on the speed."""

    def shown(result: RequestOutput) -> str:
        return result.outputs[0].text if llm._tokenizer else " ".join(map(str, result.outputs[0].token_ids))

    start = time.perf_counter()
    first_tokens: tuple[float, int] | None = None
    results: list[RequestOutput] = []
    printed = 0
    with closing(llm._stream(prompts, [params] * len(prompts))) as updates:
        for results, _ in updates:
            if first_tokens is None and results[0].outputs[0].token_ids:
                first_tokens = time.perf_counter(), _count_tokens(results)
            if not as_json:
                text = shown(results[0])
                _write(text[printed:])
                printed = len(text)
    end = time.perf_counter()

    if as_json:
        _write("".join(f"{_json_line(result)}\n" for result in results))
    else:
        _write("\n" + "".join(f"\n{shown(result)}\n" for result in results[1:]))
    answer = results[0].outputs[0]
    if answer.finish_reason == "length" and len(answer.token_ids) != params.max_tokens:
        _log.warning("the answer was cut short at max_model_len, %d", llm._engine.max_model_len)
    # The rate is that of decoding alone, unless everything came in the first update.
    total = _count_tokens(results)
    since, earlier = first_tokens if first_tokens and first_tokens[1] < total else (start, 0)
    prompt_tokens = sum(len(result.prompt_token_ids) for result in results)
    rate = (total - earlier) / (end - since)
    return f"{prompt_tokens} prompt and {total} new tokens in {end - start:.2f} s, {rate:.1f} tok/s"


def _count_tokens(results: list[RequestOutput]) -> int:
    return sum(len(result.outputs[0].token_ids) for result in results)


def _json_line(result: RequestOutput) -> str:
    answer = result.outputs[0]
    return json.dumps(
        {
            "text": answer.text,
            "token_ids": answer.token_ids,
            "prompt_token_ids": result.prompt_token_ids,
            "finish_reason": answer.finish_reason,
        }
    )


def _write(text: str) -> None:
    # An answer may hold characters that the terminal's encoding lacks.
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()
