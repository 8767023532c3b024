"""Slot 8. Its module is compiled once, into the user's cache."""

import json
import os
import subprocess
import sys

import pytest
import torch

import tenon
from support import assert_right_in_float32, generate, open_judge, open_llm, random_prompts, run_tenon, slots_in_trace

ON_ATEN = {op: {"implementations": [8]} for op in ("argmax", "index_select")}


def listed(device, **options):
    rows = json.loads(run_tenon("ops", "--device", device, "--json", **options).stdout)
    return {row["op"]: row for row in rows if row["provider"] == "aten"}


def test_every_listed_provider_passes_the_sweep(device):
    report = json.loads(run_tenon("conform", "--provider=aten", "--device", device, "--json").stdout)
    assert report["ok"]
    assert {row["op"] for row in report["providers"] if row["passed"] > 0} == set(listed(device))


def test_a_strict_run_gives_the_same_64_tokens_and_shows_slot_8(checkpoint, device, tmp_path):
    prompts = random_prompts(20)
    results = generate(open_llm(checkpoint, device, ops=ON_ATEN, trace=tmp_path / "trace.json"), prompts, 64)
    assert results[0].outputs[0].token_ids == generate(open_llm(checkpoint, "cpu"), prompts, 64)[0].outputs[0].token_ids
    assert_right_in_float32(open_judge(checkpoint), results)
    for phase in ("prefill", "decode"):
        slots = slots_in_trace(tmp_path / "trace.json", phase)
        assert slots == {op: {8 if op in ON_ATEN else 0} for op in [*slots, *ON_ATEN]}


def test_a_model_runs_on_every_provider_of_aten(checkpoint, device):
    selection = {op: {"implementations": ["aten"]} for op in listed(device)}
    llm = open_llm(checkpoint, device, ops=selection, strict=False, max_num_batched_tokens=32)
    assert_right_in_float32(open_judge(checkpoint), generate(llm, random_prompts(5, 50, 17)))


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_strict_refuses_attention_that_reads_its_lengths_on_the_host(checkpoint, device):
    with pytest.raises(ValueError, match="aten/sdpa copies to the host, which strict forbids"):
        open_llm(checkpoint, device, ops={"flash_attn_with_kvcache": {"implementations": [8]}})


def test_a_bad_index_is_an_error_on_the_cpu_and_harmless_on_a_gpu(device):
    x, index = torch.ones(3, 4, device=device), torch.tensor([0, 9, -1], device=device)
    if device == "cpu":
        with pytest.raises(RuntimeError, match=r"index_select: provider 'aten' failed: .*out of"):
            tenon.ops.index_select(x, 0, index, provider="aten")
    else:
        assert torch.from_dlpack(tenon.ops.index_select(x, 0, index, provider="aten"))[0].tolist() == [1] * 4


def test_torch_is_loaded_only_when_slot_8_is_chosen(checkpoint):
    script = """
import sys, tenon
from tenon._cli.common import open_inventory
for implementations in ["all", [8]]:
    open_inventory("cpu", None, None).offers()
    tenon.LLM(sys.argv[1], device="cpu", ops={"argmax": {"implementations": implementations}})
    print("torch" in sys.modules, "libtorch" in open("/proc/self/maps").read())
"""
    assert subprocess.check_output([sys.executable, "-c", script, checkpoint], text=True).split() == [
        *("False", "False"),
        *("True", "True"),
    ]


def test_the_errors_say_what_to_install(checkpoint, tmp_path):
    script = f"import sys, tenon; sys.modules['torch'] = None; tenon.LLM(sys.argv[1], device='cpu', ops={ON_ATEN})"
    done = subprocess.run([sys.executable, "-c", script, checkpoint], capture_output=True, text=True, check=False)
    assert "argmax cannot use slot 8 (aten): PyTorch is not installed: pip install 'torch>=2.8'" in done.stderr

    row = listed("cpu", env=os.environ | {"CXX": "no-such-compiler"})["argmax"]
    assert (row["available"], "there is no no-such-compiler: install g++" in row["reason"]) == (False, True)

    done = run_tenon("build", "aten", check=False, env=os.environ | {"CXX": "false", "XDG_CACHE_HOME": str(tmp_path)})
    assert (done.returncode, "did not compile: false" in done.stderr) == (1, True)
    assert list((tmp_path / "tenon").iterdir()) == []
