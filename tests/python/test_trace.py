"""The trace says what ran."""

import json
import re
from itertools import pairwise

import pytest
import torch

from support import generate, open_llm, random_prompts, run_cli, scores


def calls_in(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_every_call_of_every_step_is_there_with_its_slot_and_time(checkpoint, device, tmp_path):
    (tmp_path / "ops.json").write_text('{"argmax": {"implementations": [31]}}')
    flags = ["--device", device, "--dtype=bfloat16", "--max-tokens=5", "--ignore-eos", "--json", "--max-num-seqs=1"]
    done = run_cli("--model", checkpoint, "--ops", tmp_path / "ops.json", "--trace", tmp_path / "trace.json", *flags)
    assert done.returncode == 0, done.stderr
    calls = calls_in(tmp_path / "trace.json")

    def found(op, *keys):
        return [
            (call["cat"], *(call["args"][key] for key in keys))
            for call in calls
            if op in call["args"].get("parts", [call["args"]["op"]])
        ]

    assert found("argmax", "provider", "slot", "layer") == [
        (phase, "reference", 31, None) for phase in ["prefill"] + ["decode"] * 4
    ]
    assert found("flash_attn_varlen_func", "slot", "layer") == [("prefill", 0, layer) for layer in range(3)]
    assert found("flash_attn_with_kvcache", "slot", "layer") == [("decode", 0, layer) for layer in range(3)] * 4
    assert len(found("silu_and_mul")) == len(found("rotary_embedding")) == 3 * 5
    assert all(call["dur"] > 0 for call in calls)
    assert all(first["ts"] + first["dur"] <= second["ts"] + 1e-6 for first, second in pairwise(calls))


def test_tracing_changes_no_answer_and_the_file_is_whole_while_the_engine_lives(checkpoint, device, tmp_path):
    llm = open_llm(checkpoint, device, trace=tmp_path / "trace.json")
    assert calls_in(tmp_path / "trace.json") == []
    traced, plain = (generate(engine, random_prompts(20))[0] for engine in (llm, open_llm(checkpoint, device)))
    assert torch.equal(scores(traced), scores(plain))
    assert sum(call["name"] == "embedding" for call in calls_in(tmp_path / "trace.json")) == 8


@pytest.mark.parametrize("path", ["/no/such/folder/trace.json", "/dev/full", ""])
def test_a_trace_that_cannot_be_written_is_refused(checkpoint, path):
    with pytest.raises(ValueError, match="trace cannot be written"):
        open_llm(checkpoint, trace=path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_kernels_that_cudas_profiler_records_are_those_of_the_trace(checkpoint, tmp_path):
    llm = open_llm(checkpoint, "cuda", dtype="bfloat16", trace=tmp_path / "trace.json")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        generate(llm, random_prompts(9), 4)
    on_device = sorted((e for e in profile.events() if e.device_type.name == "CUDA"), key=lambda e: e.time_range.end)
    launched = [event.name for event in on_device if not event.name.startswith(("Memcpy", "Memset"))]
    traced = [name for call in calls_in(tmp_path / "trace.json") for name in call["args"]["kernel"].split("+")]
    assert len(traced) > 4 * 3 * 6
    assert traced == [re.search(r"::(\w+_kernel)[<(]", name)[1] for name in launched]
