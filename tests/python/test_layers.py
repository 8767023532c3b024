"""The rules of docs/architecture.md on what may depend on what."""

import re
import subprocess
from pathlib import Path

from support import ROOT
from tenon import _native

MAY_INCLUDE = {
    "core": set(),
    "ops": {"core"},
    "providers": {"core", "ops"},
    "plan": {"core", "ops"},
    "models": {"core", "ops"},
    "engine": {"core", "ops", "plan", "models"},
    "conformance": {"core", "ops", "plan"},
    "bench": {"core", "ops", "plan"},
    "verify": {"core", "ops", "plan", "engine", "conformance"},
    "tools": {"core", "ops", "plan"},
}
VENDOR_HEADERS = re.compile(r"cuda|cublas|hwy/|torch|ATen|Python|nanobind")


def includes():
    for file in (ROOT / "src").rglob("*"):
        if file.suffix in {".h", ".cpp", ".cu", ".cuh"}:
            for header in re.findall(r'#include [<"](.*)[>"]', file.read_text()):
                yield file.relative_to(ROOT / "src"), Path(header)


def is_allowed(file, header):
    layer, target = file.parts[0], header.parts[0]
    if target == "providers":
        return header.parts[:2] == file.parts[:2] or (file.parts[1], header.name) == ("flash_attn", "bridge.h")
    if target in MAY_INCLUDE:
        is_selection = header.name in {"provider.h", "registry.h"}
        return (target == layer or target in MAY_INCLUDE[layer]) and not (layer == "models" and is_selection)
    return layer == "providers" or not VENDOR_HEADERS.search(str(header))


def test_includes_point_down():
    found = list(includes())
    assert (Path("models/shard.cpp"), Path("ops/embedding.h")) in found
    assert not is_allowed(Path("ops/add.h"), Path("plan/plan.h"))
    assert [pair for pair in found if not is_allowed(*pair)] == []


def test_the_core_library_links_only_the_system():
    linked = subprocess.check_output(["ldd", Path(_native.__file__).parent / "lib/libtenon.so"], text=True)
    assert "libstdc++" in linked
    assert not re.search("python|torch|cuda|cublas|hwy", re.sub(r"=>.*", "", linked))


def test_every_operator_has_a_cpp_function_and_a_workload():
    header, workloads = ((ROOT / path).read_text() for path in ("include/tenon/operators.h", "src/bench/workload.cpp"))
    timed = {name.lower() for name in re.findall(r"return ops::(\w+)", workloads)}
    assert [op for op in _native.OPERATORS if f"void {op}(" not in header or op.replace("_", "") not in timed] == []
