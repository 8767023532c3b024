"""`tenon ops`, `tenon explain` and `tenon build`: which providers there are, and which would run."""

import json
from collections import Counter
from typing import Annotated

import typer

from tenon import _native
from tenon._arguments import assign, assign_selection
from tenon._checkpoint.hub import find_model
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
    open_inventory,
    print_table,
)
from tenon._providers import modules
from tenon._providers.plugins import load_plugins_for_model


def ops(
    device: Device = "auto", selection: SelectionFile = None, plugins: Plugins = None, as_json: AsJson = False
) -> None:
    """List each operator's providers on a device, and why one is missing."""
    inventory = open_inventory(device, selection, plugins)
    offers = inventory.offers()
    if as_json:
        keys = ("op", "provider", "slot", "selected", "kernels")
        rows = [
            {key: getattr(offer, key) for key in keys}
            | {"device": inventory.device, "available": offer.obstacle is None, "reason": offer.obstacle}
            for offer in offers
        ]
        print(json.dumps(rows))
        return
    print_table(
        ["operator", "provider", "slot", "selected", f"kernels on {inventory.device}"],
        [(offer.op, offer.provider, offer.slot, "yes" if offer.selected else "", _state(offer)) for offer in offers],
    )


def _state(offer: _native.Offer) -> str:
    return f"missing: {offer.obstacle}" if offer.obstacle else ", ".join(offer.kernels) or "(loaded when chosen)"


def build(library: Annotated[str, typer.Argument(help="The library's provider name, such as aten.")]) -> None:
    """Compile a library's module against the installed PyTorch, unless that is done, and print its path."""
    if library not in _native.LIBRARIES:
        raise ValueError(f"there is no library {library!r}; there are {', '.join(_native.LIBRARIES)}")
    print(modules.build(library))


def explain(
    model: Annotated[str, typer.Option(help="The same as MODEL, a folder or hub name. Only its config is read.")],
    device: Device = "auto",
    dtype: Dtype = "auto",
    selection: SelectionFile = None,
    plugins: Plugins = None,
    block_size: BlockSize = None,
    quantization: Quantization = "",
    kv_cache_dtype: KvCacheDtype = "auto",
    tensor_parallel_size: Annotated[
        int, typer.Option("--tensor-parallel-size", "--tp", help="Show one of this many ranks.")
    ] = 1,
    strict: Annotated[bool, typer.Option("--strict", help="Refuse to fall back to the reference.")] = False,
    deterministic: Deterministic = None,
    as_json: AsJson = False,
) -> None:
    """Show which provider each call of prefill and decode gets, and why."""
    options = assign(
        _native.EngineOptions(),
        device=device,
        dtype=dtype,
        block_size=block_size,
        quantization=quantization,
        kv_cache_dtype=kv_cache_dtype,
        tensor_parallel_size=tensor_parallel_size,
        strict=strict,
        deterministic=deterministic,
    )
    assign_selection(options, selection)
    load_plugins_for_model(plugins, selection)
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
    print_table(
        ["phase", "calls", "operator", "provider", "kernel", "why"],
        [(key[0], count, *key[1:]) for key, count in alike.items()],
    )
