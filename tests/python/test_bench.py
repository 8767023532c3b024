"""What `tenon bench` reports. How fast anything is, is no matter for a test."""

import json

import pytest
import torch
import transformers

from support import ROOT, run_tenon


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


@pytest.mark.parametrize(
    ("flag", "cause"), [("--case=none", "nothing was timed"), ("--dtype=int8", "int8"), ("rmsnorm", "no operator")]
)
def test_a_bad_option_is_refused(flag, cause):
    done = run_tenon("bench", "ops", "--device=cpu", flag, check=False)
    assert (done.returncode, cause in done.stderr) == (1, True)


def test_the_engines_limit_counts_the_weights_that_transformers_has(device, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 300}
    config = transformers.AutoConfig.from_pretrained(ROOT / "benchmarks/qwen3-30b-a3b", **sizes)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        weights = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
    read = sum(
        weight.numel() * (8 / 128 if "experts" in name else 1)
        for name, weight in weights.items()
        if weight.ndim > 1 and "embed" not in name
    )
    flags = ["--model", tmp_path, "--load-format=dummy", "--device", device, "--rounds=1", "--json"]
    lines = run_tenon("bench", "engine", "decode:1x16", "prefill:5", *flags).stdout.splitlines()
    limits, decode, prefill = map(json.loads, lines)
    cached = 2 * 2 * 16 * config.num_key_value_heads * config.head_dim
    assert decode["limit_tok_s"] == pytest.approx(limits["bytes_per_s"] / (2 * (read + cached)))
    assert (decode["case"], prefill["case"]) == ("decode:1x16", "prefill:5")
    assert prefill["share_of_limit"] == pytest.approx(prefill["tok_s"] / prefill["limit_tok_s"])


@pytest.mark.parametrize(("flag", "cause"), [("decode:0x64", "no case is named"), ("--tp=2", "one device")])
def test_a_bad_engine_case_is_refused(flag, cause):
    done = run_tenon("bench", "engine", "--model=none", flag, check=False)
    assert (done.returncode, cause in done.stderr) == (1, True)
