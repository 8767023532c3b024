"""gemm, the mixture-of-experts operators and sampling, against PyTorch expressions."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

from support import assert_close
from tenon import ops


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_gemm(rand, provider, trans_a, trans_b):
    a, b, c = rand(2, 24, 16), rand(16, 40), rand(40)
    stored = (a.mT.contiguous() if trans_a else a, b.mT.contiguous() if trans_b else b)
    product = a.double() @ b.double()
    assert_close(ops.gemm(*stored, c, 0.5, -2, trans_a, trans_b, provider=provider), 0.5 * product - 2 * c.double())
    assert_close(ops.gemm(*stored, c * torch.nan, 1, 0, trans_a, trans_b, provider=provider), product)


def route(gates, k, provider, **options):
    outputs = [torch.empty(len(gates), k, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32)]
    ops.topk_softmax(*outputs, gates, provider=provider, **options)
    return outputs


@pytest.mark.parametrize("renormalize", [False, True])
def test_topk_softmax(rand, provider, renormalize):
    gates, bias, padding = rand(5, 20).round(), torch.arange(20) % 3 * 0.037, torch.arange(5) == 3
    weights, ids, indices = route(
        gates, 4, provider, renormalize=renormalize, e_score_correction_bias=bias, is_padding=padding
    )
    probabilities = gates.double().softmax(1)
    order = (probabilities + bias).argsort(descending=True, stable=True)[:, :4]
    chosen = probabilities.gather(1, order)
    assert ids.tolist() == order.masked_fill(padding[:, None], -1).tolist()
    assert_close(weights, chosen / chosen.sum(1, keepdim=True) if renormalize else chosen)
    assert indices.tolist() == torch.arange(20).view(4, 5).T.tolist()


def test_topk_softmax_gives_rows_that_are_not_finite_distinct_experts(rand, provider):
    gates = rand(3, 8)
    gates[1], gates[2, 5] = torch.nan, torch.inf
    weights, ids, _ = route(gates, 2, provider)
    assert_close(weights[0], gates[0].double().softmax(0).topk(2).values)
    assert (weights[1:].tolist(), ids[1:].tolist()) == ([[0, 0]] * 2, [[0, 1]] * 2)


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_fused_experts(rand, provider, on_input, inplace):
    x, w1, w2 = rand(9, 32), rand(3, 48, 32) / 6, rand(3, 32, 24) / 6
    weights, ids, expert_map = torch.rand(9, 2), torch.randint(4, (9, 2)).int(), torch.tensor([2, -1, 0, 1]).int()
    local = expert_map[ids]
    inner = torch.einsum("tjnk,tk->tjn", w1[local].double(), x.double()) * (weights[..., None] if on_input else 1)
    outer = torch.einsum("tjkn,tjn->tjk", w2[local].double(), F.silu(inner[..., :24]) * inner[..., 24:])
    expected = (outer * ((local >= 0) * (1 if on_input else weights))[..., None]).sum(1)
    options = {"apply_router_weight_on_input": on_input, "global_num_experts": 4, "expert_map": expert_map}
    out = ops.fused_experts(x, w1, w2, weights, ids, inplace, provider=provider, **options)
    assert (out is x) == inplace
    assert_close(out, expected)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "inner", "activation"), [(2048, 768, "silu"), (2824, 712, "gelu_tanh")])
def test_experts_give_a_token_the_same_bits_from_every_kernel(device, dtype, size, inner, activation):
    torch.manual_seed(0)
    with torch.device(device):
        x = torch.randn(700, size).to(dtype)
        w1, w2 = (torch.randn(32, *shape).to(dtype) / 32 for shape in ((2 * inner, size), (size, inner)))
        weights, ids = torch.rand(700, 32).topk(8)

    def last(rows, weights=weights):
        return ops.fused_experts(x[-rows:], w1, w2, weights[-rows:], ids[-rows:], activation=activation)

    out = last(700)
    for rows in (1, 2, 5, 48, 49):
        assert torch.equal(last(rows), out[-rows:])
    # Hopper's own kernel declines these weights, and leaves many rows to the kernel of the other cards.
    assert torch.equal(last(700, weights.T.contiguous().T), out)


def test_fused_experts_refuses_quantisation_by_name():
    with pytest.raises(ValueError, match="use_fp8_w8a8"):
        ops.fused_experts(*[None] * 5, use_fp8_w8a8=True, w1_scale=None)


@pytest.mark.parametrize(
    ("order", "top_k", "top_p", "kept"),
    [("top_k_first", 4, 1.0, 4), ("top_k_first", 3, 0.7, 2), ("joint", 3, 0.7, 3), ("joint", 6, 0.5, 2)],
)
def test_sampling_draws_from_the_filtered_distribution(rand, provider, order, top_k, top_p, kept):
    logits = torch.tensor([[0.12, 0.35, 0.05, 0.25, 0.08, 0.15]]).log().to(rand(1).dtype)
    rows = torch.zeros(4000, dtype=torch.int64)

    def draw(offset):
        return ops.top_k_top_p_sampling_from_logits(
            logits, top_k, top_p, rows, order, seed=1, offset=offset, provider=provider
        )

    counts = draw(0).bincount(minlength=6)
    best = logits[0].topk(kept)
    expected = best.values.double().softmax(0) * len(rows)
    assert counts[best.indices].sum() == len(rows)
    assert ((counts[best.indices] - expected) ** 2 / expected).sum() < 16.3  # Chi-square, 3 degrees, at 0.001.
    assert torch.equal(draw(0), draw(0))
    assert not torch.equal(draw(0), draw(1))
