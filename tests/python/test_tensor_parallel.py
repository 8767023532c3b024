"""Several ranks give Transformers' answers, and end together."""

import ctypes.util
import ipaddress
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch

import tenon
from serving import Server, wait_until
from support import (
    ROOT,
    assert_right_in_float32,
    assert_right_in_half,
    edit_json,
    generate,
    judge_greedy,
    open_judge,
    open_llm,
    random_prompts,
    run_tenon,
    save_checkpoint,
    tokens_of,
)
from tenon import _native
from tenon._arguments import assign
from tenon._ranks.launcher import RemoteLoop

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
PROMPT = [5, 299, 150, 7]
FLAGS = ["--device=cpu", "--tp=2", "--skip-tokenizer-init", "--max-model-len=64"]
GENERATE = [sys.executable, "-m", "tenon", "generate", *FLAGS, "--prompt=5 299 150 7", "--max-tokens=8", "--json"]


def ranks_under(process):
    """The ids of the ranks that this process or its mpirun has started, by rank."""
    ranks = {}
    for child in descendants_of(process):
        with suppress(OSError):
            if rank := re.search(rb"(?:TENON|OMPI_COMM_WORLD)_RANK=(\d+)", Path(f"/proc/{child}/environ").read_bytes()):
                ranks[int(rank[1])] = child
    return [ranks[rank] for rank in sorted(ranks)]


def descendants_of(process):
    return [each for child in children_of(process) for each in (child, *descendants_of(child))]


def children_of(process):
    return [int(entry.name) for entry in Path("/proc").glob("[0-9]*") if status(entry.name).get("PPid") == str(process)]


def status(process):
    try:
        return dict(re.findall(r"(\w+):\s*(\S+)", Path(f"/proc/{process}/status").read_text()))
    except OSError:
        return {}


def have_ended(processes):
    return all(status(process).get("State", "Z") == "Z" for process in processes)


@pytest.fixture
def open_ranks(monkeypatch):
    """On a GPU, all ranks share the first."""
    llms = []

    def open_one(model, device="cpu", size=2, **options):
        if device == "cuda":
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join([first] * size))
        llms.append(open_llm(model, device, tensor_parallel_size=size, strict=device == "cpu", **options))
        return llms[-1]

    yield open_one
    for llm in llms:
        llm._engine.close()
    assert ranks_under(os.getpid()) == []


# Neither the vocabulary nor the widths divide, four ranks outnumber the KV heads, and the last of them has no part of
# any expert. The first model has every bias and a head of its own.
UNEVEN = {"vocab_size": 1031, "intermediate_size": 603, "num_attention_heads": 4, "num_hidden_layers": 2}
SHAPES = {"llama": UNEVEN, "qwen3_moe": UNEVEN | {"moe_intermediate_size": 9, "tie_word_embeddings": True}}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", SHAPES)
def test_ranks_give_the_tokens_and_logprobs_of_transformers(open_ranks, tmp_path, device, family, size):
    save_checkpoint(tmp_path, family, **SHAPES[family])
    llm = open_ranks(tmp_path, device, size, max_num_batched_tokens=24, num_kv_blocks=7, max_model_len=100)
    prompts = [*random_prompts(40, 1, 17, vocab_size=1031), {"prompt_token_ids": [0, 1030, 515, 516, 527, 528]}]
    results = generate(llm, prompts, 20, logprobs=2)
    judge = open_judge(tmp_path)
    judge.set_experts_implementation("eager")  # The default takes no odd width.
    assert_right_in_float32(judge, results)
    assert llm._engine.stats().num_preemptions > 0
    # Without log-probabilities, each rank picks among its own tokens.
    assert tokens_of(generate(llm, prompts, 20, logprobs=None, prompt_logprobs=None)) == tokens_of(results)

    settings = {"temperature": 0.8, "top_k": 30, "seed": 3, "repetition_penalty": 1.3, "prompt_logprobs": None}
    alone = open_llm(tmp_path, device)
    assert tokens_of(generate(llm, prompts, **settings)) == tokens_of(generate(alone, prompts, **settings))
    with pytest.raises(ValueError, match="token id 1031, outside the vocabulary"):
        generate(llm, {"prompt_token_ids": [1031]})


@pytest.mark.parametrize("sign", [1, -1])
def test_ranks_break_a_tie_for_the_first_token_and_never_pick_their_padding(open_ranks, tmp_path, device, sign):
    save_checkpoint(tmp_path, "llama", **UNEVEN)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"][:] = sign * weights["lm_head.weight"][0]  # One sign puts every logit below padding's 0.
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    results = generate(open_ranks(tmp_path, device), random_prompts(3, 9), 4, logprobs=None, prompt_logprobs=None)
    assert tokens_of(results) == [[0] * 4] * 2


def test_bfloat16_ranks_err_no_more_than_transformers_and_trace_their_collectives(
    open_ranks, checkpoint, device, tmp_path
):
    llm = open_ranks(checkpoint, device, dtype="bfloat16", trace=tmp_path / "trace.json")
    assert_right_in_half(checkpoint, device, "bfloat16", generate(llm, random_prompts(*range(100, 120)), 3))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    traced = {(event["name"], event["cat"], event["args"]["kernel"]) for event in events[1:]}
    assert {(op, phase, "mpi") for op in ("all_reduce", "all_gather") for phase in ("prefill", "decode")} <= traced


def test_every_setting_method_and_result_of_the_loop_reaches_rank_0_and_back(editable):
    weights = safetensors.torch.load_file(editable / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    weights["model.embed_tokens.weight"][0] = float("nan")
    safetensors.torch.save_file(weights, editable / "model.safetensors")
    edit_json(editable / "config.json", tie_word_embeddings=False, max_position_embeddings=100_000)
    options = assign(_native.EngineOptions(), model=editable, device="cpu", tensor_parallel_size=2, on_warning=print)
    options.on_load_progress = lambda *counts: None

    def run(prompt, **settings):
        (request_id,) = loop.add([(prompt, assign(_native.SamplingParams(), max_tokens=1, **settings))])
        while True:
            for progress in loop.collect(0).progress:
                if progress.request_id == request_id:
                    return progress

    loop = RemoteLoop(options, [])
    try:
        assert [run(PROMPT * 5, cache_salt=salt).num_cached_tokens for salt in "aab"] == [0, 16, 0]
        assert run(PROMPT, sequence_bias=[([7, 123], 1000.0)]).token_ids == [123]
        failed = run([0])
        assert (failed.finish_reason, "finite" in failed.error) == ("error", True)

        # The bias keeps it from the damaged token, which would end it.
        ids = loop.add([(PROMPT, assign(_native.SamplingParams(), max_tokens=None, logit_bias={123: 100}))])
        loop.pause(ids)
        wait_until(lambda: loop.stats().num_paused == 1, 30)
        loop.resume(ids)
        wait_until(lambda: loop.stats().num_running == 1, 30)
    finally:
        loop.stop()


def test_explain_shows_the_collectives_and_needs_no_other_rank(checkpoint, device):
    calls = json.loads(run_tenon("explain", "--model", checkpoint, "--device", device, "--tp=4", "--json").stdout)
    sums = [call for call in calls if call["op"] == "all_reduce" and call["phase"] == "decode"]
    assert [call["layer"] for call in sums] == [None, 0, 0, 1, 1, 2, 2]
    assert {call["kernel"] for call in calls if call["op"].startswith("all_")} == {"mpi" if device == "cpu" else "nccl"}


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("flags", "is_shared", "kernels"),
    [
        (["--tp=2", "--deterministic"], False, ("nccl", "nccl")),
        (["--tp=4", "--deterministic"], False, ("mpi", "nccl")),
        (["--tp=2"], True, ("mpi", "mpi")),
    ],
)
def test_explain_shows_when_collectives_go_through_the_host(checkpoint, device, flags, is_shared, kernels):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": f"{first},{first}" if is_shared else first}
    calls = json.loads(
        run_tenon("explain", "--model", checkpoint, "--device", device, *flags, "--json", env=env).stdout
    )
    shown = {(call["op"], call["kernel"]) for call in calls if call["op"].startswith("all_")}
    assert shown == set(zip(("all_reduce", "all_gather"), kernels, strict=True))


@pytest.mark.parametrize("launcher", [[], MPIRUN], ids=["started by Tenon", "under mpirun"])
def test_a_rank_has_its_gpu_before_its_plugins_load(checkpoint, tmp_path, launcher):
    (tmp_path / "plugin.py").write_text("""
import os, pathlib, tenon

rank = tenon._native.launched_rank()
pathlib.Path(__file__).with_name(f"rank {rank}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
tenon.provider("add", name="idle", device="cpu")(lambda *arguments: None)
""")
    command = [*launcher, *GENERATE, "--model", checkpoint, "--plugin", tmp_path / "plugin.py"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "5,7,9"}
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True, timeout=60, env=env)
    assert [(tmp_path / f"rank {rank}").read_text() for rank in (0, 1)] == ["5,7", "7,5"]


def test_a_provider_that_only_this_process_has_is_refused_with_the_remedy(checkpoint):
    tenon.provider("all_gather", name="homebound", device="cpu")(lambda *arguments: None)
    with pytest.raises(ValueError, match=r"'homebound' of all_gather is registered only in your own .* plugins="):
        open_llm(checkpoint, tensor_parallel_size=2, ops={"all_gather": {"implementations": ["homebound"]}})
    assert ranks_under(os.getpid()) == []


def test_what_cannot_be_split_or_started_is_refused(checkpoints):
    with pytest.raises(ValueError, match=r"size=3 cannot split .* 6 attention heads and 2 KV heads.*: 1, 2, 6$"):
        open_llm(checkpoints("llama"), tensor_parallel_size=3)
    with pytest.raises(ValueError, match=r"rank \d: block_size must be a multiple of 16"):
        open_llm(checkpoints("llama"), tensor_parallel_size=2, block_size=5)
    assert ranks_under(os.getpid()) == []


def listening_addresses(processes):
    """Where the processes' TCP sockets listen and their UDP sockets are bound."""
    held = set()
    for process in processes:
        for descriptor in Path(f"/proc/{process}/fd").iterdir():
            with suppress(FileNotFoundError):
                held.add(os.readlink(descriptor))
    addresses = []
    for table in Path("/proc/net").glob("[tu][cd]p*"):
        for _, local, _, state, *_, inode in (line.split()[:10] for line in table.read_text().splitlines()[1:]):
            if f"socket:[{inode}]" in held and (state == "0A" or table.name.startswith("udp")):
                words = re.findall(r"\w{8}", local.partition(":")[0])
                addresses.append(
                    ipaddress.ip_address(b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words))
                )
    return addresses


def test_ranks_listen_nowhere_and_need_no_mpi(open_ranks, checkpoint):
    llm = open_ranks(checkpoint)
    generate(llm, "a")
    processes = descendants_of(os.getpid())
    assert len(ranks_under(os.getpid())) == 2
    assert listening_addresses(processes) == []
    assert not any("libmpi" in Path(f"/proc/{rank}/maps").read_text() for rank in processes)


@pytest.mark.skipif(ctypes.util.find_library("nccl") is None, reason="no NCCL")
def test_nccl_listens_on_loopback_whatever_is_set_for_a_cluster(open_ranks, checkpoint, tmp_path, monkeypatch):
    """Making an id opens NCCL's first socket, and needs no GPU."""
    (tmp_path / "plugin.py").write_text("""
import ctypes, os, tenon

if tenon._native.launched_rank() == 0:
    assert ctypes.CDLL("libnccl.so.2").ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
tenon.provider("add", name="idle", device="cpu")(lambda *arguments: None)
""")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "^lo")
    monkeypatch.setenv("NCCL_COMM_ID", "127.0.0.1:0")  # Where the first rank would listen.
    open_ranks(checkpoint, plugins=[tmp_path / "plugin.py"])
    assert {address.is_loopback for address in listening_addresses(descendants_of(os.getpid()))} == {True}


def test_each_of_two_ranks_reads_and_holds_little_more_than_half(open_ranks, tmp_path):
    """The embeddings are a third of the weights. Memory is counted above that of ranks with next to no model."""

    def usage(name, **shape):
        open_ranks(save_checkpoint(tmp_path / name, "llama3", **shape), num_kv_blocks=1, max_model_len=16)
        ranks = [rank for rank in children_of(os.getpid()) if rank not in seen]
        seen.extend(ranks)
        read = [int(re.search(r"rchar: (\d+)", Path(f"/proc/{rank}/io").read_text())[1]) for rank in ranks]
        return read, [int(status(rank)["RssAnon"]) * 1024 for rank in ranks]

    seen = list(children_of(os.getpid()))  # Such as the one that compiles grammars.
    bare = usage("bare", hidden_size=16, intermediate_size=16)
    loaded = usage("large", hidden_size=512, intermediate_size=4096, vocab_size=20_000)
    weights = (tmp_path / "large/model.safetensors").stat().st_size
    shares = [
        (after - before) / weights
        for pair in zip(bare, loaded, strict=True)
        for before, after in zip(*pair, strict=True)
    ]
    assert len(shares) == 4
    assert all(0.45 < share <= 0.6 for share in shares), shares


def test_a_rank_that_dies_fails_the_call_and_leaves_no_other(open_ranks, checkpoint):
    llm = open_ranks(checkpoint, hf_overrides={"max_position_embeddings": 100_000}, max_model_len=None)
    ranks = ranks_under(os.getpid())
    threading.Timer(0.2, os.kill, [ranks[1], signal.SIGKILL]).start()
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"rank 1 of 2 died \(signal 9"):
        generate(llm, "a", None)
    assert time.monotonic() - start < 30
    assert have_ended(ranks)
    with pytest.raises(RuntimeError, match="rank 1 of 2 died"):
        generate(llm, "a")


def test_a_step_that_fails_on_one_rank_names_it_and_ends_them_all(open_ranks, checkpoint, tmp_path):
    (tmp_path / "plugin.py").write_text("""
import os, tenon

@tenon.provider("all_reduce", name="unplugged", device="cpu")
def unplugged(tensor):
    if os.environ["TENON_RANK"] == "1" and len(tensor.shape) == 2:
        raise OSError("the card fell out")
    tenon.ops.all_reduce(tensor, provider="reference")
""")
    llm = open_ranks(
        checkpoint, plugins=[tmp_path / "plugin.py"], ops={"all_reduce": {"implementations": ["unplugged"]}}
    )
    with pytest.raises(RuntimeError, match=r"rank 1: all_reduce.*the card fell out"):
        generate(llm, "a")
    wait_until(lambda: ranks_under(os.getpid()) == [], 30)


@pytest.mark.parametrize("victim", ["rank", "server"])
def test_a_server_and_its_ranks_end_together(checkpoint, victim):
    with Server(checkpoint, *FLAGS) as server:
        status_code, reply = server.request(
            "/v1/completions", {"model": str(checkpoint), "prompt": PROMPT, "max_tokens": 3, "ignore_eos": True}
        )
        assert (status_code, reply["usage"]["completion_tokens"]) == (200, 3)
        ranks = ranks_under(server.process.pid)
        assert {address.is_loopback for address in listening_addresses([server.process.pid, *ranks])} == {True}
        os.kill(ranks[0] if victim == "rank" else server.process.pid, signal.SIGKILL)
        assert server.process.wait(30) != 0
        assert victim == "server" or "tenon: error: rank 0 of 2 died" in server.log()
        wait_until(lambda: have_ended(ranks), 30)


FORKING_PROGRAM = """
import os, signal, sys, threading, tenon

llm = tenon.LLM(sys.argv[1], device="cpu", tensor_parallel_size=2, hf_overrides={"max_position_embeddings": 100_000})
def answer(max_tokens):
    params = tenon.SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    return llm.generate("a", params, use_tqdm=False)[0].outputs[0].token_ids

before = answer(4)
try:
    threading.Timer(0.1, os.killpg, [0, signal.SIGINT]).start()
    answer(None)
except KeyboardInterrupt:
    pass
if os.fork() == 0:
    try:
        answer(1)
    except RuntimeError as error:
        sys.exit(str(error))
os.wait()
if os.fork() != 0:
    print(answer(4) == before, flush=True)
sys.stdin.read()
"""


def test_ranks_survive_ctrl_c_and_a_fork_but_not_their_program(checkpoint):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, "-c", FORKING_PROGRAM, checkpoint]
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as program:
        assert program.stdout.readline() == "True\n"
        ranks = ranks_under(program.pid)
        program.kill()  # Its second child lives on, with copies of the connections.
        assert len(ranks) == 2
        wait_until(lambda: have_ended(ranks), 30)
        assert "does not survive a fork" in program.communicate()[1]


@pytest.fixture
def on_two_machines(tmp_path):
    """Makes the command of a script in which "$@" runs a rank on each of two machines, as MPI sees it: each has its own
    name and network, and a virtual cable joins them."""
    isolated = ["unshare", "--map-root-user", "--net", "--mount"]
    probe = subprocess.run([*isolated, "ip", "link", "add", "near", "type", "veth"], check=False, capture_output=True)
    if probe.returncode != 0:
        pytest.skip(f"network namespaces cannot be made here: {probe.stderr}")
    agent = tmp_path / "agent"  # In place of ssh.
    agent.write_text("""#!/bin/sh
shift
exec ip netns exec far unshare --uts sh -c "hostname far; $*"
""")
    agent.chmod(0o755)
    cabling = """
mount -t tmpfs none /run
ip netns add far
ip link add near type veth peer name end netns far
ip address add 192.0.2.1/24 dev near
ip -n far address add 192.0.2.2/24 dev end
for link in lo near; do ip link set $link up; done
for link in lo end; do ip -n far link set $link up; done
"""
    places = ["--host", "localhost,192.0.2.2", "--mca", "plm_rsh_agent", agent, "--mca", "btl", "self,tcp"]
    return lambda script, *words: [*isolated, "sh", "-ec", cabling + script, "sh", *MPIRUN, *places, *words]


def test_under_mpirun_ranks_in_separate_network_namespaces_answer_once(checkpoint, on_two_machines):
    script = '"$@"; ip -n far -json -statistics link show end'
    command = on_two_machines(script, *GENERATE, "--ignore-eos", "--model", checkpoint)
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert done.returncode == 0, done.stderr
    answer, (cable,) = map(json.loads, done.stdout.splitlines())
    assert answer["token_ids"] == judge_greedy(open_judge(checkpoint), PROMPT, 8)
    hidden_bytes = 192 * 4
    assert cable["stats64"]["tx"]["bytes"] > (len(PROMPT) + 7) * 7 * hidden_bytes
    (advice,) = re.findall(r"a machine that vanishes.* (--mca .* --mca .*)", done.stderr)
    assert advice in (ROOT / "docs/parallelism.md").read_text()


def test_under_mpirun_a_machine_that_vanishes_ends_the_ranks_on_both_sides(checkpoint, on_two_machines):
    """The advised settings, shortened from 21 seconds to 2."""
    keepalive = [word for name in ("time", "intvl", "probes") for word in ("--mca", f"oob_tcp_keepalive_{name}", "1")]
    script = '"$@" </dev/null & read _; ip netns pids far | xargs echo far:; ip -n far link set end down; wait $!'
    command = on_two_machines(
        script, *keepalive, sys.executable, "-m", "tenon", "serve", checkpoint, *FLAGS, "--port=0"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as shell:
        try:
            assert "Serving" in next(line for line in shell.stdout if "Serving" in line or "vanishes" in line)
            ranks = ranks_under(shell.pid)
            with pytest.raises(subprocess.TimeoutExpired):  # An idle engine is not a dead one.
                shell.wait(2.5)
            log = shell.communicate("\n", timeout=30)[0]
        except BaseException:
            os.killpg(shell.pid, signal.SIGTERM)
            raise
    assert shell.returncode != 0
    assert re.search(r"lost communication.*192\.0\.2\.2", log, re.DOTALL), log
    far = re.search(r"far: (.*)", log)[1].split()
    assert [str(rank) in far for rank in ranks] == [False, True]
    wait_until(lambda: have_ended(ranks + far), 10)


def test_ranks_start_in_a_slurm_job_of_one_task_with_a_safe_path(checkpoint, tmp_path):
    folder = tmp_path / "modules"
    folder.mkdir()
    (folder / "beside.py").touch()
    (tmp_path / "plugin.py").write_text(
        "import beside, tenon\ntenon.provider('add', name='idle', device='cpu')(lambda *arguments: None)"
    )
    env = {"SLURM_JOBID": "1", "SLURM_NODELIST": "localhost", "SLURM_TASKS_PER_NODE": "1", "PYTHONSAFEPATH": "1"}
    env |= {"PYTHONPATH": str(folder)}
    done = run_tenon(*GENERATE[3:], "--model", checkpoint, "--plugin", tmp_path / "plugin.py", env=os.environ | env)
    assert len(json.loads(done.stdout)["token_ids"]) == 8


def test_under_mpirun_ranks_with_other_weights_are_refused(checkpoint):
    rank = [*GENERATE, "--model", checkpoint]
    command = [*MPIRUN[:-1], "1", *rank, ":", "-n", "1", *rank, "--load-format=dummy"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode != 0, "the ranks need the same model" in done.stderr) == (True, True)


def test_under_mpirun_a_rank_that_dies_ends_the_rest(checkpoint):
    command = [*MPIRUN, sys.executable, "-m", "tenon", "serve", checkpoint, *FLAGS, "--port=0"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as mpirun:
        try:
            assert any("Serving" in line for line in mpirun.stdout)
            ranks = children_of(mpirun.pid)
            os.kill(max(ranks), signal.SIGKILL)
            assert mpirun.wait(30) != 0
        finally:
            mpirun.terminate()
        assert re.search(r"rank \d .* exited on signal 9", mpirun.stdout.read())
    assert len(ranks) == 2
    wait_until(lambda: have_ended(ranks), 30)
