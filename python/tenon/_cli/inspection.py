"""`tenon ops` and `tenon explain`: which providers there are, and which would run."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from tenon import _native
from tenon._arguments import assign, assign_selection
from tenon._hub import find_model

Device = Annotated[str, typer.Option(help="auto, cpu, cuda (or nvidia) or metax.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print a JSON list.")]


def ops(device: Device = "auto", as_json: AsJson = False) -> None:
    """List each operator's providers on a device."""
    device, providers = _native.list_providers(device)
    kernels: dict[tuple[str, str, int], list[str]] = {}
    for op, provider, slot, kernel in providers:
        kernels.setdefault((op, provider, slot), []).append(kernel)
    rows = [
        {"op": op, "provider": provider, "slot": slot, "device": device, "available": True, "kernels": names}
        for (op, provider, slot), names in kernels.items()
    ]
    if as_json:
        print(json.dumps(rows))
    else:
        _print_table(
            ["operator", "provider", "slot", f"kernels on {device}"],
            [(*key, ", ".join(names)) for key, names in kernels.items()],
        )


def explain(
    model: Annotated[str, typer.Option(help="A Hugging Face folder or hub name. Only its config is read.")],
    device: Device = "auto",
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    selection: Annotated[str | None, typer.Option("--ops", help="An ops.json that chooses providers.")] = None,
    block_size: Annotated[int, typer.Option(help="Tokens in a page of the KV cache.")] = 16,
    strict: Annotated[bool, typer.Option("--strict", help="Refuse to fall back to the reference.")] = False,
    deterministic: Annotated[bool, typer.Option("--deterministic", help="Use only batch-invariant kernels.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show which provider each call of prefill and decode gets, and why."""
    options = assign(
        _native.EngineOptions(),
        device=device,
        dtype=dtype,
        block_size=block_size,
        strict=strict,
        deterministic=deterministic,
    )
    assign_selection(options, selection)
    options.model = find_model(model, weights=False, tokenizer=False)
    calls = _native.explain(options)
    if as_json:
        keys = ("op", "provider", "slot", "kernel", "phase", "layer", "parts", "reason")
        print(json.dumps([{key: getattr(call, key) for key in keys} for call in calls]))
        return
    alike = Counter(
        (call.phase, " + ".join(call.parts) or call.op, f"{call.provider} ({call.slot})", call.kernel, call.reason)
        for call in calls
    )
    _print_table(
        ["phase", "calls", "operator", "provider", "kernel", "why"],
        [(key[0], count, *key[1:]) for key, count in alike.items()],
    )


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
