"""`tenon verify`."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from tqdm import tqdm

from tenon import _native
from tenon._arguments import assign, assign_selection, token_ids
from tenon._checkpoint.hub import find_model, is_adapter
from tenon._cli.common import (
    AsJson,
    BlockSize,
    Deterministic,
    Device,
    Dtype,
    KvCacheDtype,
    Plugins,
    Quantization,
    SelectionFile,
    print_table,
)
from tenon._cli.options import Model
from tenon._cli.prompting import parse_token_ids
from tenon._providers.plugins import load_plugins_for_model
from tenon._text.tokenizer import Tokenizer
from tenon._verify.saved_call import json_ready, save_call

if TYPE_CHECKING:
    from tenon._verify.comparison import Comparison, Stage

# Long enough to fill more than two pages of the cache.
_DEFAULT_PROMPT = (
    "A mortise and tenon joins two pieces of wood without a nail. The carpenter cuts a tongue on one, a slot in the "
    "other, and checks the fit 3 times before gluing, because"
)
_DEFAULT_IDS = [(37 * position + 11) % 251 for position in range(41)]
_DEFAULT_SAVE = Path("wrong_call.safetensors")
_MOST_PRINTED = 5
_PROVIDER_COLUMNS = ("op", "provider", "kernel")


@dataclass(frozen=True)
class _Subject:
    """The run under test."""

    options: _native.EngineOptions
    prompt: list[int]
    spell: Callable[[int], str]


def verify(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="Text to continue, with no chat template.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, max=2**31, help="4 by default, or 64 with --against.")
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="Compare layers and logits with 'transformers', or with another ops.json.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="With --against: an HTML page to write.")] = None,
    save: Annotated[
        Path | None,
        typer.Option(help=f"Where a wrong call's tensors go; {_DEFAULT_SAVE} by default. No file is overwritten."),
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    selection: SelectionFile = None,
    plugins: Plugins = None,
    block_size: BlockSize = None,
    load_format: Annotated[str, typer.Option(help="auto, or dummy for seeded random weights.")] = "auto",
    quantization: Quantization = "",
    kv_cache_dtype: KvCacheDtype = "auto",
    skip_tokenizer_init: Annotated[
        bool, typer.Option("--skip-tokenizer-init", help="The prompt is token ids.")
    ] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Refuse to fall back to the reference.")] = False,
    deterministic: Deterministic = None,
    as_json: AsJson = False,
) -> None:
    """Run a model, check every call against the reference, and name the first wrong one."""
    if (report and against is None) or (save and against is not None):
        raise ValueError("--report goes with --against, and --save without it")
    if against == "transformers" and load_format == "dummy":
        raise ValueError("Transformers cannot load Tenon's dummy weights; compare with an ops.json instead")
    if against == "transformers" and kv_cache_dtype.startswith("fp8"):
        raise ValueError("Transformers has no FP8 KV cache; compare with an ops.json instead")
    for output in filter(None, (report, save)):
        if output.is_dir() or not output.parent.is_dir():
            raise ValueError(f"{output} cannot be written: it must be a file in a folder that exists")
    settings: dict[str, object] = {
        "device": device,
        "dtype": dtype,
        "load_format": load_format,
        "quantization": quantization,
        "kv_cache_dtype": kv_cache_dtype,
    }
    settings |= {"strict": strict, "deterministic": deterministic, "on_warning": logging.getLogger("tenon").warning}
    options = assign(_native.EngineOptions(), **settings, **({} if block_size is None else {"block_size": block_size}))
    assign_selection(options, selection)
    load_plugins_for_model(plugins, selection)
    has_text = not skip_tokenizer_init and (load_format != "dummy" or prompt is not None)
    options.model = folder = find_model(model, weights=load_format != "dummy", tokenizer=has_text)
    if is_adapter(folder):
        raise ValueError(f"{model} holds an adapter, and verify takes only its base model")
    if against == "transformers" and folder.is_file():
        raise ValueError("Transformers computes something else for a GGUF file; compare with an ops.json instead")
    subject = _Subject(options, *_read_prompt(prompt, Tokenizer(folder) if has_text else None))
    if against is None:
        ok = _check_calls(subject, max_tokens or 4, save or _DEFAULT_SAVE, as_json=as_json)
    else:
        ok = _compare(subject, max_tokens or 64, against, report, title=f"{model} against {against}", as_json=as_json)
    if not ok:
        raise typer.Exit(1)


def _read_prompt(prompt: str | None, tokenizer: Tokenizer | None) -> tuple[list[int], Callable[[int], str]]:
    if tokenizer is not None:
        ids = tokenizer.encode(_DEFAULT_PROMPT if prompt is None else prompt, add_special_tokens=True)
        return ids, lambda token: repr(tokenizer.decode([token])) if tokenizer.has_token(token) else str(token)
    return token_ids("the prompt", _DEFAULT_IDS if prompt is None else parse_token_ids(prompt)), str


def _check_calls(subject: _Subject, max_tokens: int, save: Path, *, as_json: bool) -> bool:
    faults: list[dict[str, Any]] = []

    def on_fault(kind: str, fault: dict[str, Any], *arguments: Mapping[str, Any]) -> None:
        faults.append(fault | {"kind": kind, "saved": None})
        try:
            faults[0]["saved"] = str(save_call(save, fault, *arguments))
        except OSError as error:  # The finding matters more than its file.
            logging.getLogger("tenon").warning("the call could not be saved to %s: %s", save, error.strerror)

    with tqdm(desc="Checking", unit="call", disable=None, leave=False) as bar:
        run = _native.check_calls(subject.options, subject.prompt, max_tokens, on_fault, bar.update)
    if not faults:
        _warn_of_unchecked(subject.options, {(op, provider) for op, provider, *_ in run["tallies"]})
    if as_json:
        checked = [
            dict(zip(("op", "provider", "calls", "share_of_allowed_error"), row, strict=True)) for row in run["tallies"]
        ]
        result = {"ok": not faults, "first_bad": faults[0] if faults else None, "checked": checked}
        print(json.dumps(json_ready(result | {key: run[key] for key in ("device", "dtype")})))
    elif faults:
        _print_fault(faults[0])
    else:
        rows = [(op, provider, calls, f"{share:.0%}") for op, provider, calls, share in run["tallies"]]
        print_table(["operator", "provider", "calls", "most of the allowed error"], rows)
        total = sum(calls for _, _, calls, _ in run["tallies"])
        print(f"\nAll {total} calls agree with the reference ({run['device']}, {run['dtype']}).")
    return not faults


def _warn_of_unchecked(options: _native.EngineOptions, checked: set[tuple[str, str]]) -> None:
    for offer in _native.Inventory(options, [], []).offers():
        if offer.selected and offer.provider != "native" and (offer.op, offer.provider) not in checked:
            message = "%s on %s is selected, but never ran and was not checked; `tenon explain` says what did"
            logging.getLogger("tenon").warning(message, offer.op, offer.provider)


def _print_fault(fault: Mapping[str, Any]) -> None:
    parts = f" ({' + '.join(fault['parts'])})" if fault["parts"] else ""
    layer = "outside the layers" if fault["layer"] is None else f"layer {fault['layer']}"
    label = "NOT FINITE" if fault["kind"] == "not_finite" else "WRONG"
    print(f"{label} {fault['op']}{parts} on {fault['provider']}/{fault['kernel']} (slot {fault['slot']})")
    print(f"  where: {layer}, step {fault['step']} ({fault['phase']})\n  {fault['tensor']}: {fault['fault']}")
    if fault["saved"]:
        print(f"  saved: {fault['saved']}")


def _compare(subject: _Subject, max_tokens: int, against: str, page: Path | None, *, title: str, as_json: bool) -> bool:
    # These import NumPy, which no other command needs.
    from tenon._verify import judges  # noqa: PLC0415
    from tenon._verify.comparison import LEAST_POSITIONS, compare  # noqa: PLC0415
    from tenon._verify.report import render_report, stage_name  # noqa: PLC0415

    options = subject.options
    if against == "transformers":
        judges.require_transformers(options.model)
    elif not Path(against).is_file():
        raise ValueError(f"--against takes 'transformers' or an ops.json, and {against} is no file")
    if len(subject.prompt) + max_tokens <= LEAST_POSITIONS:
        raise ValueError(f"--against needs more than {LEAST_POSITIONS} tokens in all to tell what the noise is")
    try:
        run = judges.run_tenon(options, subject.prompt, max_tokens)
    except judges.NotFiniteError:
        message = "the activations are not finite, so there is no comparison or page; looking for the call instead"
        logging.getLogger("tenon").warning(message)
        _check_calls(subject, max_tokens, _DEFAULT_SAVE, as_json=as_json)
        return False
    judges.require_comparable(run, is_against_transformers=against == "transformers")
    _warn_of_unchecked(options, {(op, provider) for op, provider, _ in run.providers})
    providers = {"Providers under test": run.providers}
    tokens = [*subject.prompt, *run.token_ids[:-1]]

    def judge(dtype: str) -> judges.Activations:
        if against == "transformers":
            return judges.run_transformers(options.model, run.device, dtype, tokens)
        assign(options, ops=against, dtype=dtype, strict=False)
        judged = judges.run_tenon(options, tokens, 1)
        providers["The judge's providers"] = judged.providers
        return judged.activations

    truth = judge("float32")
    comparison = compare(run, truth, truth if run.dtype == "float32" else judge(run.dtype))
    verdict = f"{_verdict(comparison, max_tokens)} ({run.device}, {run.dtype})"
    if page is not None:
        details = {
            "tokens": tokens,
            "prompt_length": len(subject.prompt),
            "spell": subject.spell,
            "providers": providers,
        }
        page.write_text(render_report(comparison, title=title, verdict=verdict, **details), "utf-8", "backslashreplace")  # type: ignore[arg-type]
    if as_json:
        ran = [dict(zip(_PROVIDER_COLUMNS, row, strict=True)) for row in run.providers]
        print(
            json.dumps(json_ready(_summary(comparison) | {"providers": ran, "device": run.device, "dtype": run.dtype}))
        )
        return comparison.ok
    print_table(["operator", "provider", "kernel"], run.providers)
    print()
    print_table(
        ["output of", "error", "noise", ""],
        [(stage_name(s), f"{s.error:.1e}", f"{s.noise:.1e}", _remark(s)) for s in comparison.stages],
    )
    print()
    for parting in comparison.partings[:_MOST_PRINTED]:
        print(
            f"New token {parting.index}: Tenon picks {subject.spell(parting.token_id)}, the judge "
            f"{subject.spell(parting.judge_token_id)}. The margin is {parting.margin:.3g} and the noise "
            f"{parting.noise:.3g}: {'a fault' if parting.is_fault else 'a near tie'}."
        )
    print(verdict)
    return comparison.ok


def _remark(stage: "Stage") -> str:
    return f"fault{_at_outliers(stage)}" if stage.is_fault else ""


def _at_outliers(stage: "Stage") -> str:
    count = len(stage.outliers)
    if count == 0:
        return ""
    return f" at token {', '.join(map(str, stage.outliers))}" if count <= _MOST_PRINTED else f" at {count} tokens"


def _verdict(comparison: "Comparison", max_tokens: int) -> str:
    tokens = f"{max_tokens - len(comparison.partings)} of {max_tokens} greedy tokens agree"
    if stage := comparison.first_faulty_stage:
        where = "the logits" if stage.layer is None else f"layer {stage.layer}"
        return f"Fault: the error first passes rounding in {where}{_at_outliers(stage)}, and {tokens}"
    if not comparison.ok:
        return f"Fault: {tokens}, and one that differs is no near tie"
    if any(position.is_outlier for stage in comparison.stages for position in stage.positions):
        return (
            f"No fault found, and {tokens}; but some tokens stand out where the judge chose other experts, "
            "and only `tenon verify` without --against can check those"
        )
    return f"No fault: every error is that of rounding, and {tokens}"


def _summary(comparison: "Comparison") -> dict[str, Any]:
    first = comparison.first_faulty_stage
    return {
        "ok": comparison.ok,
        "first_bad": None if comparison.ok else {"op": None, "provider": None, "layer": first and first.layer},
        "stages": [
            {"layer": s.layer, "error": s.error, "noise": s.noise, "fault": s.is_fault, "outliers": s.outliers}
            for s in comparison.stages
        ],
        "partings": [asdict(parting) | {"fault": parting.is_fault} for parting in comparison.partings],
    }
