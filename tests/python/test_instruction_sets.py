"""Whole models on each instruction set of this CPU. A process chooses its set once, so each run has its own."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tenon
from support import assert_right_in_float32, assert_right_in_half, open_judge, random_prompts, scores

# Linux's flags decide what the CPU has, so that a Tenon which overlooks a set fails.
FLAGS = {
    "portable": set(),
    "sse4": {"sse4_2", "pclmulqdq", "aes"},
    "avx2": {"avx2", "fma", "f16c", "bmi2"},
    "avx512": {"avx512f", "avx512vl", "avx512dq", "avx512bw"},
    "avx512bf16": {"avx512_bf16"},
    "amx": {"amx_bf16"},
}
RUN_JOBS = """
import pickle, sys, tenon
jobs = pickle.load(sys.stdin.buffer)
results = [tenon.LLM(**options).generate(prompts, params, use_tqdm=False) for options, prompts, params in jobs]
pickle.dump(results, sys.stdout.buffer)
"""


@pytest.fixture(params=FLAGS)
def instruction_set(request):
    if missing := FLAGS[request.param] - set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"the CPU lacks {', '.join(sorted(missing))}")
    return request.param


def job(model, prompts, max_tokens, **options):
    params = tenon.SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    return {"model": model, "device": "cpu", "strict": True, "max_model_len": 600} | options, prompts, params


def run_on(instruction_set, *jobs):
    environment = os.environ | {"TENON_KERNELS": instruction_set}
    command = [sys.executable, "-c", RUN_JOBS]
    return pickle.loads(subprocess.check_output(command, input=pickle.dumps(jobs), env=environment, timeout=300))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_answers_are_right_and_batch_invariant(checkpoints, family, instruction_set, tmp_path):
    model, trace = checkpoints(family), tmp_path / "trace.json"
    prompts = random_prompts(*range(60, 160, 5))
    half = {"dtype": "bfloat16", "deterministic": True}
    in_float32, together, alone, in_chunks = run_on(
        instruction_set,
        job(model, random_prompts(1, 17, 130), 20, dtype="float32"),
        job(model, prompts, 20, **half),
        job(model, prompts[-1:], 20, **half, trace=trace),
        job(model, prompts[-3:], 20, **half, block_size=48, max_num_batched_tokens=11, max_num_seqs=3),
    )
    calls = [event["args"] for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    assert {call["kernel"] for call in calls if call["op"].endswith(("linear", "experts"))} == {instruction_set}

    assert_right_in_float32(open_judge(model), in_float32)
    assert_right_in_half(model, "cpu", "bfloat16", together)
    assert torch.equal(scores(alone[-1]), scores(together[-1]))
    assert torch.equal(scores(in_chunks[-1]), scores(together[-1]))
