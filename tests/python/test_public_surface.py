"""What docs/compatibility.md promises. The files in tests/released/ may grow, but nothing in them may change."""

import dataclasses
import enum
import inspect
import json
import re
import subprocess
import typing
from pathlib import Path

import pytest
import torch
import typer.main

import tenon
from support import ROOT, open_llm, run_tenon, slots_in_trace
from tenon import _cli, _native
from tenon._server import protocol
from tenon._server.app import build_app
from tenon._server.metrics import Metrics
from tenon._server.model import ServedModel

RELEASED = ROOT / "tests/released"


def assert_released(name, lines):
    assert list(lines) == (RELEASED / name).read_text().splitlines()


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def python_lines(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from python_lines(f"{name}.{member}", getattr(value, member))
    elif inspect.isfunction(value):
        yield f"{name}{signature(value)}"
    elif inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    elif inspect.isclass(value):
        fields = getattr(value, "__annotations__", {})
        if dataclasses.is_dataclass(value):
            yield f"{name}, pickled as {value.__module__}.{value.__name__}"
        else:
            yield from (f"{name}[{key!r}]" for key in fields)
        for member in sorted(vars(value).keys() - fields.keys()):
            if not member.startswith("_") or member in ("__init__", "__call__", "__dlpack__", "__dlpack_device__"):
                yield from python_lines(f"{name}.{member}", getattr(value, member))
    else:
        yield name


def test_python_names_and_signatures():
    assert_released("python.txt", python_lines("tenon", tenon))
    assert [path.name for path in Path(tenon.__file__).parent.glob("[!_]*.py")] == ["ops.py"]


def flag_lines(name, command):
    for parameter in command.params:
        spellings = sorted(parameter.opts + parameter.secondary_opts)
        shown = " ".join(spellings) if parameter.param_type_name == "option" else "ARGUMENT"
        kind, *_ = typing.get_args(inspect.signature(command.callback).parameters[parameter.name].annotation)
        choices = "|".join(typing.get_args(kind)) if typing.get_origin(kind) is typing.Literal else ""
        yield " ".join(filter(None, [name, shown, choices, f"= {parameter.default!r}"]))
    for word, subcommand in sorted(getattr(command, "commands", {}).items()):
        yield from flag_lines(f"{name} {word}", subcommand)


def test_commands_and_flags():
    assert_released("flags.txt", flag_lines("tenon", typer.main.get_command(_cli._app)))


def key_paths(value, path=""):
    if isinstance(value, list) and value:
        return {found for entry in value for found in key_paths(entry, path)}
    if isinstance(value, dict):
        return {found for key, entry in value.items() for found in key_paths(entry, f"{path}.{key}")}
    return {path[1:]}


def test_the_keys_of_json_output(checkpoint, tmp_path):
    (tmp_path / "ops.json").write_text("{}")
    (tmp_path / "idle.json").write_text('{"silu_and_mul": {"implementations": ["idle"]}}')
    (tmp_path / "idle.py").write_text(
        'import tenon\ntenon.provider("silu_and_mul", name="idle", device="cpu")(lambda out, input: None)'
    )
    model = ["--model", checkpoint]
    wrong = ["--plugin=idle.py", "--ops=idle.json"]
    commands = {
        "conform": ["conform", "silu_and_mul", "--size=37"],
        "explain": ["explain", *model],
        "generate": ["generate", *model, "--max-tokens=1", "--trace=trace.json"],
        "ops": ["ops"],
        "verify": ["verify", *model, "--max-tokens=1"],
        "verify --against": ["verify", *model, "--max-tokens=1", "--against=ops.json"],
        "failing conform": ["conform", "silu_and_mul", "--size=37", *wrong],
        "failing verify": ["verify", *model, "--max-tokens=1", *wrong],
        "bench ops": ["bench", "ops", "argmax", "--case=1 rows*"],
        "bench engine": ["bench", "engine", *model, "--rounds=1", "prefill:8"],
    }
    printed = {
        name: run_tenon(*command, "--device=cpu", "--json", cwd=tmp_path, check="failing" not in name).stdout
        for name, command in commands.items()
    }
    printed |= {name: f"[{','.join(printed[name].splitlines())}]" for name in printed if name.startswith("bench")}
    printed["trace"] = (tmp_path / "trace.json").read_text()
    printed["manifest"] = (Path(_native.__file__).parent / "lib/tenon_manifest.json").read_text()
    outputs = {name: json.loads(text) for name, text in printed.items()}
    outputs["manifest"] = dict.fromkeys(outputs["manifest"])  # The rest depends on the build.
    assert_released("json.txt", (f"{name}: {' '.join(sorted(key_paths(value)))}" for name, value in outputs.items()))


def test_routes_request_fields_and_metrics(checkpoint):
    model = ServedModel(open_llm(checkpoint), ["m"], chat_template=None, tool_parser="auto", reasoning_parser="auto")
    routes = build_app(model, api_keys=[], max_pending=1).routes
    lines = [f"{' '.join(sorted(route.methods))} {route.path}" for route in routes]
    for name in ("ChatRequest", "CompletionRequest", "DetokenizeRequest", "StreamOptions", "TokenizeRequest"):
        request = getattr(protocol, name)
        lines.append(f"{name}: {' '.join(sorted({*request.model_fields, *request.HARMLESS, *request.NEUTRAL}))}")
    metrics = re.findall(r"# TYPE (vllm:.*)", Metrics(model.engine, "m").render().decode())
    assert_released("server.txt", lines + [metric for metric in metrics if "_created" not in metric])


def test_declarations_in_the_headers():
    def declarations(header):
        code = re.sub(r"//.*|#(?!define TENON_PLUGIN_ABI).*", "", header.read_text())
        return [f"{header.name}: {' '.join(part.split())}" for part in code.split(";") if part.strip()]

    headers = sorted((ROOT / "include/tenon").iterdir())
    assert_released("headers.txt", (line for header in headers for line in declarations(header)))


def test_variables_build_options_slots_and_the_arguments_that_providers_get():
    def found(pattern, *globs):
        texts = [file.read_text() for glob in globs for file in ROOT.glob(glob)]
        return " ".join(sorted({name for text in texts for name in re.findall(pattern, text)}))

    variables = found(r'"((?:TENON|VLLM)_[A-Z_]+)"', "src/**/*.cpp", "python/**/*.py")
    options = found(r"(?m)^(?:option\(|set\((?=.* CACHE ))(TENON_\w+)", "CMakeLists.txt", "cmake/*")
    offers = json.loads(run_tenon("ops", "--device=cpu", "--json").stdout)
    slots = sorted({(offer["slot"], offer["provider"]) for offer in offers})
    lines = [f"environment: {variables}", f"cmake: {options}", *(f"slot {slot}: {name}" for slot, name in slots)]
    assert_released("names.txt", lines + [f"{op}: {' '.join(fields)}" for op, fields in _native.OPERATORS.items()])


@pytest.fixture(scope="module")
def first_abi_plugin(tmp_path_factory):
    library = tmp_path_factory.mktemp("plugin") / "abi_1.so"
    subprocess.run(["cc", "-shared", "-fPIC", RELEASED / "abi_1.c", "-o", library], check=True)
    return library


def test_a_plugin_built_for_the_first_abi_runs(first_abi_plugin):
    tenon.load_plugin(first_abi_plugin)
    x, y = torch.arange(12.0).reshape(3, 4).unbind(1)[:2]
    assert torch.equal(tenon.ops.add(x, y, alpha=0.5, provider="abi_1"), torch.add(x, y, alpha=0.5))
    with pytest.raises(ValueError, match="takes float32 vectors"):
        tenon.ops.add(x.half(), y.half(), provider="abi_1")


def test_a_stored_selection_opens_whole(first_abi_plugin, checkpoint, tmp_path):
    flags = ["--device=cpu", "--plugin", first_abi_plugin, "--ops", RELEASED / "ops.json", "--json"]
    offers = [offer for offer in json.loads(run_tenon("ops", *flags).stdout) if offer["selected"]]
    selected = {op: [offer["slot"] for offer in offers if offer["op"] == op] for op in ("add", "gemm", "rms_norm")}
    assert selected == {"add": [0, 24], "gemm": [31], "rms_norm": [0, 31]}
    run_tenon("generate", "--model", checkpoint, "--max-tokens=2", "--trace", tmp_path / "trace.json", *flags)
    ran = slots_in_trace(tmp_path / "trace.json")
    assert (ran["rms_norm"], ran["silu_and_mul"], ran["linear"]) == ({31}, {31}, {0})
