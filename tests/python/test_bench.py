"""What `tenon bench` reports. How fast anything is, is no matter for a test."""

import json

import pytest
import torch
import transformers

from support import ROOT, run_tenon
from tenon._bench.engine_cases import open_meter
from tenon._options import EngineOptions


def test_providers_stand_side_by_side_with_their_share_of_a_limit(device, tmp_path):
    source = f"""
import tenon
tenon.provider("rms_norm", name="picky", device="{device}", supports=lambda: "is picky")(lambda *arguments: None)
"""
    (tmp_path / "picky.py").write_text(source)
    flags = ["--device", device, "--plugin", tmp_path / "picky.py", "--json"]
    limits, native, picky = map(json.loads, run_tenon("bench", "ops", "rms_norm", *flags).stdout.splitlines())
    tokens = int(native["case"].split()[0])
    moved = 2 * (2 * tokens + 1) * 4096
    assert (native["op"], native["provider"], native["limit"]) == ("rms_norm", "native", "memory")
    assert native["share_of_limit"] == pytest.approx(moved / native["seconds"] / limits["bytes_per_s"])
    assert (picky["case"], picky["slot"], "is picky" in picky["declined"]) == (native["case"], 24, True)


def test_the_longest_name_keeps_to_its_column():
    name = "fused_sigmoid_gating_delta_rule_update"
    *_, heading, row = run_tenon("bench", "ops", name, "--device=cpu", "--case=decode 1x1").stdout.splitlines()
    assert row[: heading.index("case")] == f"{name}  "


@pytest.mark.parametrize(
    ("flag", "cause"), [("--case=none", "nothing was timed"), ("--dtype=int8", "int8"), ("rmsnorm", "no operator")]
)
def test_a_bad_option_is_refused(flag, cause):
    done = run_tenon("bench", "ops", "--device=cpu", flag, check=False)
    assert (done.returncode, cause in done.stderr) == (1, True)


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "llama-3.1-8b"])
def test_a_steps_work_is_that_of_the_weights_that_transformers_has(device, shape):
    config = transformers.AutoConfig.from_pretrained(ROOT / "benchmarks" / shape)
    with torch.device("meta"):
        weights = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
    head = weights["lm_head.weight"].numel()
    in_layers = sum(
        weight.numel() * (8 / 128 if "experts" in name else 1)
        for name, weight in weights.items()
        if weight.ndim > 1 and "layers" in name
    )
    layers, width = config.num_hidden_layers, config.head_dim
    cached = 2 * layers * 8000 * config.num_key_value_heads * width
    scores = layers * config.num_attention_heads * 4096 * 4097 / 2

    # Activations, which the sums here leave out, add a little to the bytes.
    meter = open_meter(ROOT / "benchmarks" / shape, EngineOptions(device=device, dtype="float16"))
    assert 1 <= meter.decode([8000]).bytes / (2 * (in_layers + head + cached)) < 1.005
    assert meter.prefill([4096]).flops == pytest.approx(2 * (4096 * in_layers + head + 2 * scores * width), rel=1e-3)
    assert meter.prefill([128]).bytes > 2 * (in_layers + head)


def test_a_short_prefill_is_held_to_the_rate_of_reading_its_weights(device, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 300}
    transformers.AutoConfig.from_pretrained(ROOT / "benchmarks/qwen3-30b-a3b", **sizes).save_pretrained(tmp_path)
    flags = ["--model", tmp_path, "--load-format=dummy", "--device", device, "--rounds=1", "--json"]
    lines = run_tenon("bench", "engine", "decode:1x16", "prefill:1", *flags).stdout.splitlines()
    limits, decode, prefill = map(json.loads, lines)
    meter = open_meter(tmp_path, EngineOptions(device=device))
    for figure, work in ((decode, meter.decode([16])), (prefill, meter.prefill([1]))):
        least_seconds = max(work.bytes / limits["bytes_per_s"], work.flops / limits["flops_per_s"])
        assert figure["limit_tok_s"] == pytest.approx(1 / least_seconds)
        assert figure["share_of_limit"] == pytest.approx(figure["tok_s"] / figure["limit_tok_s"])
    assert (decode["case"], prefill["case"]) == ("decode:1x16", "prefill:1")


@pytest.mark.parametrize(("flag", "cause"), [("decode:0x64", "no case is named"), ("--tp=2", "one device")])
def test_a_bad_engine_case_is_refused(flag, cause):
    done = run_tenon("bench", "engine", "--model=none", flag, check=False)
    assert (done.returncode, cause in done.stderr) == (1, True)
