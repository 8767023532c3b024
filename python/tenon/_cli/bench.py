"""`tenon bench`."""

import json
import statistics
from typing import Annotated, Any

import typer

from tenon import _native
from tenon._bench.engine_cases import NO_DRAFTS, Floor, default_cases, generator_of, open_meter, parse_case
from tenon._cli.common import Device, Operators, Plugins, Providers, SelectionFile, open_inventory
from tenon._cli.model_command import ModelCommand
from tenon._cli.options import EngineFlags, Model, with_flag_groups

bench = typer.Typer(help="Measure speed beside the machine's limits.", no_args_is_help=True)
AsJsonLines = Annotated[bool, typer.Option("--json", help="Print a line of JSON for each figure.")]
_COLUMNS = "{:<38}  {:<32}  {:<10}  {:>12}  {:>14}  {}"


@bench.command()
def limits(
    device: Device = "auto", selection: SelectionFile = None, plugins: Plugins = None, as_json: AsJsonLines = False
) -> None:
    """Measure the rates at which this machine reads memory and multiplies."""
    _report_limits(open_inventory(device, selection, plugins), as_json=as_json)


@bench.command()
def ops(
    operators: Operators = None,
    providers: Providers = None,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "bfloat16",
    case: Annotated[str, typer.Option(help="Only the cases whose names match a shell pattern.")] = "",
    device: Device = "auto",
    selection: SelectionFile = None,
    plugins: Plugins = None,
    as_json: AsJsonLines = False,
) -> None:
    """Time providers side by side, each with its share of the memory or the compute limit."""
    inventory = open_inventory(device, selection, plugins, operators, providers)
    peaks: list[_native.Peaks] = []

    def report(timing: _native.Timing) -> None:
        if not peaks:  # Only now, so that a mistake in the options costs no wait.
            peaks.append(_report_limits(inventory, as_json=as_json))
            if not as_json:
                print("\n" + _COLUMNS.format("operator", "case", "provider", "time", "rate", "share of limit"))
        figure = _figure(timing, peaks[0])
        print(json.dumps(figure) if as_json else _row(figure), flush=True)

    inventory.time_operators(dtype, case, report)
    if not peaks:
        raise ValueError("nothing was timed: no case matches")


@bench.command(cls=ModelCommand)
@with_flag_groups
def engine(
    *,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CASE]...", help="decode:BATCHxCONTEXT, prefill:TOKENS or mixed. Some by default."),
    ] = None,
    model: Model,
    rounds: Annotated[int, typer.Option(min=1, help="Runs of each case, after one that makes the plans.")] = 3,
    as_json: AsJsonLines = False,
    flags: EngineFlags,
) -> None:
    """Time a model through LLM.generate, each case with its share of the machine's limit."""
    cases = [parse_case(name) for name in names or []]
    if flags.tensor_parallel_size > 1:
        raise ValueError("the limits are those of one device, so --tensor-parallel-size must be 1")
    # The limits come first, while there is memory for measuring them.
    inventory = open_inventory(flags.device, None, None)
    cases = cases or default_cases(inventory.device)
    peaks = _report_limits(inventory, as_json=as_json)
    flags.skip_tokenizer_init = True
    flags.speculative_config = flags.speculative_config or NO_DRAFTS
    flags.max_model_len = flags.max_model_len or max(case.longest for case in cases)
    for case in cases:
        if case.longest > flags.max_model_len or case.batch > flags.max_num_seqs:
            raise ValueError(f"{case} needs --max-model-len={case.longest} and --max-num-seqs={case.batch}, or more")
    llm = flags.load(model)
    floor = Floor(open_meter(model, flags), peaks.bytes_per_second, peaks.flops_per_second)
    for case in cases:
        speeds = [case.measure(generator_of(llm)) for _ in range(1 + rounds)]
        speed, limit = statistics.median(speeds[1:]), case.limit(floor)
        figure = {"case": str(case), "tok_s": speed, "limit_tok_s": limit, "share_of_limit": speed / limit}
        row = f"{case!s:<20}{speed:>12,.1f} tok/s{speed / limit:6.0%} of {limit:,.1f}"
        print(json.dumps(figure) if as_json else row, flush=True)


def _report_limits(inventory: _native.Inventory, *, as_json: bool) -> _native.Peaks:
    peaks = inventory.measure_peaks()
    figures = {"device": inventory.device, "bytes_per_s": peaks.bytes_per_second, "flops_per_s": peaks.flops_per_second}
    rates = f"{peaks.bytes_per_second / 1e9:,.1f} GB/s and {peaks.flops_per_second / 1e9:,.0f} GFLOP/s"
    print(json.dumps(figures) if as_json else f"The limits of this {inventory.device} are {rates}.", flush=True)
    return peaks


def _figure(timing: _native.Timing, peaks: _native.Peaks) -> dict[str, Any]:
    figure = {"op": timing.op, "case": timing.workload, "provider": timing.provider, "slot": timing.slot}
    if timing.refusal is not None:
        return figure | {"declined": timing.refusal}
    least_seconds = {"memory": timing.bytes / peaks.bytes_per_second, "compute": timing.flops / peaks.flops_per_second}
    bound = max(least_seconds, key=least_seconds.__getitem__)
    return figure | {
        "kernel": timing.kernel,
        "seconds": timing.seconds,
        "bytes_per_s": timing.bytes / timing.seconds,
        "flops_per_s": timing.flops / timing.seconds,
        "limit": bound,
        "share_of_limit": least_seconds[bound] / timing.seconds,
    }


def _row(figure: dict[str, Any]) -> str:
    names = figure["op"], figure["case"], figure["provider"]
    if "declined" in figure:
        return _COLUMNS.format(*names, "declined", "", figure["declined"])
    by_memory = figure["limit"] == "memory"
    rate = f"{figure['bytes_per_s'] / 1e9:,.1f} GB/s" if by_memory else f"{figure['flops_per_s'] / 1e9:,.0f} GFLOP/s"
    share = f"{figure['share_of_limit']:4.0%} of {figure['limit']}"
    return _COLUMNS.format(*names, f"{figure['seconds'] * 1e6:,.1f} us", rate, share)
