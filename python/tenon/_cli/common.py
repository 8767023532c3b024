"""Options and output that several commands share."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from tenon import _native
from tenon._arguments import assign, assign_selection
from tenon._options import DETERMINISTIC_HELP, KV_CACHE_DTYPE_HELP, QUANTIZATION_HELP
from tenon._providers.plugins import load_plugins
from tenon._text.printable import printable

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BlockSize = Annotated[int | None, typer.Option(help="Tokens in a page of the KV cache.")]
Deterministic = Annotated[bool | None, typer.Option("--deterministic/--no-deterministic", help=DETERMINISTIC_HELP)]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda (or nvidia) or metax.")]
Dtype = Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")]
KvCacheDtype = Annotated[str, typer.Option(help=KV_CACHE_DTYPE_HELP)]
Operators = Annotated[list[str] | None, typer.Argument(metavar="[OP]...", help="All operators by default.")]
Plugins = Annotated[list[str] | None, typer.Option("--plugin", help="A .py or .so file of providers. May be repeated.")]
Providers = Annotated[
    list[str] | None,
    typer.Option(
        "--provider", help="A name or slot. May be repeated. By default: native, plug-ins, and libraries in --ops."
    ),
]
Quantization = Annotated[str, typer.Option(help=QUANTIZATION_HELP)]
SelectionFile = Annotated[str | None, typer.Option("--ops", help="An ops.json that chooses providers.")]


def open_inventory(
    device: str,
    selection: str | None,
    plugins: list[str] | None,
    operators: list[str] | None = None,
    providers: list[str] | None = None,
) -> _native.Inventory:
    options = assign(_native.EngineOptions(), device=device)
    assign_selection(options, selection)
    load_plugins(plugins)
    return _native.Inventory(options, operators or [], providers or [])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
