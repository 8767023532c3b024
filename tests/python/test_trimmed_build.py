"""An ops.json given to CMake. The build is for the CPU alone, and ccache has nearly all of it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tenon
from support import ROOT, run_tenon, slots_in_trace

SELECTION = {
    "argmax": {"implementations": [8]},
    "index_select": {"implementations": ["aten"]},
    "gemm": {"implementations": [31]},
    "rms_norm": {"implementations": [0]},
}


def manifest_of(package):
    return json.loads((package / "lib/tenon_manifest.json").read_text())


def install(selection_text, folder):
    (folder / "ops.json").write_text(selection_text)
    settings = [
        f"cmake.define.TENON_OPS={folder / 'ops.json'}",
        "cmake.define.TENON_CUDA=OFF",
        "build-dir=build/trimmed",
    ]
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    return subprocess.run(
        [*command, *(f"-C{entry}" for entry in settings), ROOT], capture_output=True, text=True, check=False
    )


def test_an_untrimmed_manifest_lists_everything():
    manifest = manifest_of(Path(tenon._native.__file__).parent)
    assert manifest["native"] == list(tenon._native.OPERATORS)
    assert {"argmax", "linear"} < set(manifest["linked"]["aten"])


@pytest.mark.packaging
def test_a_kernel_file_goes_only_with_the_last_operator_that_lists_it(tmp_path):
    selection = {op: {"implementations": [31]} for op in tenon._native.OPERATORS}
    selection |= {"rms_norm": {"implementations": [31, "native"]}, "copy_": {"implementations": "all"}}
    (tmp_path / "ops.json").write_text(json.dumps(selection))
    options = ["-GNinja", "-DTENON_CUDA=OFF", f"-DTENON_OPS={tmp_path / 'ops.json'}"]
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, *options], capture_output=True, check=True)
    compiled = set(re.findall(r"providers/cpu/(\w+)\.cpp", (tmp_path / "build.ninja").read_text()))
    assert compiled & {"elementwise", "copy", "gather", "linear", "sampling"} == {"elementwise", "copy"}

    # The GPU module still links: each function that it calls is either kept or empty.
    generated = (tmp_path / "generated/cuda_kernels.cpp").read_text()
    assert set(re.findall(r"void (\w+)\(Registry&\);", generated)) == {"add_norm", "add_norm_chains", "add_copy"}
    called = set(re.findall(r"(add_\w+)\(registry\)", (ROOT / "src/providers/cuda/module.cpp").read_text()))
    assert called - set(re.findall(r"void (\w+)\(Registry&\) \{\}", generated)) == {"add_listed_kernels"}


@pytest.mark.packaging
def test_a_trimmed_build_holds_only_what_was_selected_and_runs_a_model(checkpoint, tmp_path):
    done = install("\ufeff" + json.dumps(SELECTION, indent=2).replace("\n", "\r\n"), tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    package = tmp_path / "site/tenon"
    assert manifest_of(package) == {
        "devices": ["cpu"],
        "native": [op for op in tenon._native.OPERATORS if op not in ("argmax", "index_select", "gemm")],
        "linked": {"aten": ["argmax", "index_select"]},
    }
    assert "gemm.cpp" not in (ROOT / "build/trimmed/build.ninja").read_text()

    def run_trimmed(*arguments):
        # Without `site`, the editable install cannot take its place.
        paths = os.pathsep.join([str(package.parent), *(path for path in sys.path if path.endswith("site-packages"))])
        command = [sys.executable, "-S", "-m", "tenon", *map(str, arguments)]
        return subprocess.run(
            command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, check=False
        )

    flags = [
        "generate",
        "--model",
        checkpoint,
        "--device=cpu",
        "--strict",
        "--max-tokens=8",
        "--temperature=0",
        "--json",
    ]
    done = run_trimmed(*flags, "--trace", tmp_path / "trace.json")
    assert done.stdout == run_tenon(*flags).stdout, done.stderr
    slots = slots_in_trace(tmp_path / "trace.json")
    assert {op for op in slots if slots[op] != {0}} == {"argmax", "index_select"}

    (tmp_path / "wider.json").write_text('{"argmax": {"implementations": [0]}}')
    refused = run_trimmed(*flags, "--ops", tmp_path / "wider.json").stderr
    assert "argmax has no provider on cpu in slot 0 (native), which the build's ops.json leaves out" in refused


@pytest.mark.packaging
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"rmsnorm": {"implementations": [0]}}', "there is no operator 'rmsnorm'"),
        ('{"add": {"implementations": [0, 16]}}', "add has no provider in slot 16 (flash_attn) on cpu"),
    ],
)
def test_a_bad_selection_stops_the_build(tmp_path, content, cause):
    done = install(content, tmp_path)
    assert done.returncode != 0
    assert cause in done.stdout + done.stderr
