"""The operators of a gated DeltaNet layer, against Transformers' PyTorch functions."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from transformers.models.qwen3_5 import modeling_qwen3_5 as judge

from support import assert_close
from tenon import ops

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, CHANNELS = 2, 4, 24, 72, 136


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


class Convolution:
    def __init__(self, rand, tokens):
        self.x, self.weight, self.bias = rand(tokens, CHANNELS), rand(CHANNELS, 4), rand(CHANNELS)
        self.states = rand(6, 3, CHANNELS).transpose(1, 2)

    def run(self, tokens, starts, slots, mapping=None, **options):
        addresses = (int32(slots), None, int32(starts), mapping and int32(mapping))
        arguments = (self.x[tokens], self.states, self.weight, self.bias, "silu", *addresses, None)
        return ops.causal_conv1d_update(*arguments, **options)[0]

    def judge(self, tokens, state):
        state, x = state.double()[None].clone(), self.x[tokens].double().T[None]
        out = judge.causal_conv1d_update(x, state, self.weight.double(), self.bias.double(), "silu")
        return out[0].T, state[0]


class DeltaRule:
    def __init__(self, rand, tokens):
        self.q, self.k = rand(2, 1, tokens, KEY_HEADS, KEY_DIM)
        self.v, (self.a, self.b) = rand(1, tokens, HEADS, VALUE_DIM), rand(2, tokens, HEADS)
        self.a_log, self.dt_bias = rand(2, HEADS).float() - 1
        self.states = rand(6, HEADS, KEY_DIM, VALUE_DIM).float().transpose(2, 3)

    def run(self, tokens, starts, slots, mapping=None, **options):
        gates = (self.a_log, self.a[tokens], self.b[tokens], self.dt_bias)
        heads = (self.q[:, tokens], self.k[:, tokens], self.v[:, tokens])
        states = (self.states, True, int32(starts), int32(slots), None)
        arguments = (*gates, *heads, 1.0, 20.0, None, *states, True, False, mapping and int32(mapping), None)
        return ops.fused_sigmoid_gating_delta_rule_update(*arguments, **options)[0][0]

    def judge(self, tokens, state):
        g = -self.a_log.exp() * F.softplus(self.a[None, tokens].float() + self.dt_bias)
        # Transformers 5.17 takes a key head for each value head.
        heads = (
            each[:, tokens].float().repeat_interleave(HEADS // each.shape[2], 2) for each in (self.q, self.k, self.v)
        )
        out, state = judge.torch_recurrent_gated_delta_rule(
            *heads,
            g=g,
            beta=self.b[None, tokens].float().sigmoid(),
            initial_state=state.mT[None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return out[0], state[0].mT


@pytest.fixture(params=[Convolution, DeltaRule])
def layer(request, rand):
    return request.param(rand, 40)


def test_a_ragged_batch_is_updated_in_place(layer, provider):
    before, starts, slots = layer.states.clone(), [0, 1, 3, 40], [4, 0, 2]
    out = layer.run(slice(None), starts, slots, provider=provider)
    for (start, end), slot in zip(itertools.pairwise(starts), slots, strict=True):
        expected, state = layer.judge(slice(start, end), before[slot])
        assert_close(out[start:end], expected)
        assert_close(layer.states[slot], state)
    assert torch.equal(layer.states[1::2], before[1::2])


def test_a_state_can_start_from_zeros_and_be_stored_after_any_token(layer, provider):
    """As drafts need, to be rolled back."""
    layer.run(slice(0, 7), [0, 7], [-1], [5, 4, -1, 3, 2, -1, 1], provider=provider)
    for slot, length in {5: 1, 4: 2, 3: 4, 2: 5, 1: 7}.items():
        assert_close(layer.states[slot], layer.judge(slice(0, length), torch.zeros_like(layer.states[0]))[1])


def test_no_bit_depends_on_chunks_or_on_neighbours(layer):
    first = layer.states[0].clone()
    whole = layer.run(slice(None), [0, 40], [0])
    generator = random.Random(0)
    for _ in range(5):
        layer.states[1] = first
        edges = [0, *sorted(generator.sample(range(1, 40), generator.randint(1, 20))), 40]
        for start, end in itertools.pairwise(edges):
            others = generator.randint(0, start)
            out = layer.run(slice(start - others, end), [0, others, others + end - start], [2, 1])
            assert torch.equal(out[others:], whole[start:end])
        assert torch.equal(layer.states[1], layer.states[0])


@pytest.mark.parametrize("kind", [Convolution, DeltaRule])
def test_a_cpu_refuses_tokens_and_slots_that_do_not_exist(kind, provider):
    layer = kind(torch.randn, 2)
    for addresses, message in [
        (([0, 3], [0]), "spans tokens 0 to 3, but there are 2"),
        (([0, 2], [6]), "index 6 is out of range"),
        (([0, 2], [0], [-1, 7]), "index 7 is out of range"),
        (([0, 1, 2], [0]), r"must have shape \[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.run(slice(None), *addresses, provider=provider)


@pytest.mark.parametrize(("activation", "activate"), [("swish", F.silu), ("sigmoid", F.sigmoid)])
def test_rmsnorm_fn(rand, provider, activation, activate):
    x, z, weight = rand(3, 5, 40), rand(3, 5, 80)[..., 40:], rand(40).float()
    (out,) = ops.rmsnorm_fn(x, weight, None, z, 0.01, None, True, activation, None, provider=provider)
    assert_close(out, F.rms_norm(x.double(), [40], weight.double(), 0.01) * activate(z.double()))
