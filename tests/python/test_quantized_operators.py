"""The operators for quantised weights, against PyTorch and compressed-tensors."""

import pytest
import torch

from quantized_checkpoints import WEIGHT_ONLY
from support import assert_close
from tenon import ops

FLOAT8 = torch.float8_e4m3fn


def to_float8(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FLOAT8)


def assert_same_bits(actual, expected):
    assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


def test_scaled_fp8_quant(rand, provider):
    x, fixed = rand(9, 300), torch.tensor([0.004])
    quantized, scale = ops.scaled_fp8_quant(x, fixed, provider=provider)
    assert scale is fixed
    assert_same_bits(quantized, to_float8(x, fixed))
    quantized, scales = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True, provider=provider)
    torch.testing.assert_close(scales, x.float().abs().amax(1, keepdim=True) / 448, atol=0, rtol=2e-7)
    assert_same_bits(quantized, to_float8(x, scales))


def test_one_scale_from_a_whole_batch_is_refused():
    with pytest.raises(ValueError, match="depend on the batch"):
        ops.scaled_fp8_quant(torch.ones(2, 8))


def test_per_token_group_quant_fp8(rand, provider):
    x = rand(9, 384)
    quantized, scales = ops.per_token_group_quant_fp8(x, 128, provider=provider)
    torch.testing.assert_close(scales, x.float().unflatten(1, (3, 128)).abs().amax(2) / 448, atol=0, rtol=2e-7)
    assert_same_bits(quantized, to_float8(x, scales.repeat_interleave(128, 1)))


@pytest.mark.parametrize(("of_a", "of_b"), [((), ()), ((5, 1), (1, 64)), ((5, 2), (2, 2))])
def test_cutlass_scaled_mm(rand, provider, of_a, of_b):
    def scaled(matrix, scales):
        grid = scales.reshape(scales.shape or (1, 1)).double()
        return matrix.double() * grid.kron(torch.ones(matrix.shape[0] // len(grid), matrix.shape[1] // len(grid.T)))

    a, b, bias = rand(5, 256).to(FLOAT8), rand(64, 256).to(FLOAT8).T, rand(64)
    scale_a, scale_b = torch.rand(of_a) / 4, torch.rand(of_b) / 4
    out = ops.cutlass_scaled_mm(a, b, scale_a, scale_b, bias.dtype, bias, provider=provider)
    assert_close(out, scaled(a, scale_a) @ scaled(b, scale_b) + bias)


@pytest.mark.parametrize("outputs", [8, 64], ids=["as many as groups of 32", "more"])
def test_cutlass_scaled_mm_takes_channel_scales_as_they_are_stored(rand, provider, outputs):
    a, weight = rand(5, 256).to(FLOAT8), rand(outputs, 256).to(FLOAT8)
    of_tokens, of_channels = torch.rand(5, 1) / 4, torch.rand(outputs, 1) / 4
    out = ops.cutlass_scaled_mm(a, weight.T, of_tokens, of_channels, rand(1).dtype, provider=provider)
    assert_close(out, (a.double() * of_tokens) @ (weight.double() * of_channels).T)


def test_weight_only_linear_takes_the_tensors_of_compressed_tensors(rand, provider):
    x, bias, perm = rand(5, 256), rand(40), torch.randperm(256).int()
    stored, weight = WEIGHT_ONLY["w4a16"](rand(40, 256).float() / 16)
    out = ops.weight_only_linear(x, stored["weight_packed"], bias, stored["weight_scale"], perm=perm, provider=provider)
    assert_close(out, x[:, perm].double() @ weight.double().T + bias)


def test_quantized_experts_are_fused_experts_of_the_same_weights(rand, provider):
    def stack(*shape):
        stored, weights = zip(*(WEIGHT_ONLY["w4a16"](rand(*shape).float() / 16) for _ in range(3)), strict=True)
        return *(torch.stack([each[key] for each in stored]) for key in ("weight_packed", "weight_scale")), weights

    (w1, w1_scale, first), (w2, w2_scale, second) = stack(256, 256), stack(256, 128)
    x, weights, ids = rand(6, 256), torch.rand(6, 2) / 2, torch.randint(3, (6, 2)).int()
    out = ops.quantized_experts(x, w1, w2, weights, ids, w1_scale=w1_scale, w2_scale=w2_scale, provider=provider)
    assert_close(out, ops.fused_experts(x.float(), torch.stack(first), torch.stack(second), weights, ids))


def wide_product(kind, outputs, inputs, dtype):
    """A product with random weights, and those weights in float32."""
    if kind == "float8 blocks":
        weight, scales = torch.randn(outputs, inputs).to(FLOAT8), torch.rand(outputs // 128, inputs // 128) / 32

        def by_group(x):
            quantized, of_x = ops.per_token_group_quant_fp8(x, 128)
            out = ops.cutlass_scaled_mm(quantized, weight.T, of_x, scales.T, dtype)
            return out, quantized.float() * of_x.repeat_interleave(128, 1)

        return by_group, weight.float() * scales.kron(torch.ones(128, 128))
    if kind == "float8 channels":
        weight, scales = torch.randn(outputs, inputs).to(FLOAT8), torch.rand(outputs, 1) / 64

        def by_token(x):
            quantized, of_x = ops.scaled_fp8_quant(x, use_per_token_if_dynamic=True)
            return ops.cutlass_scaled_mm(quantized, weight.T, of_x, scales.T, dtype), quantized.float() * of_x

        return by_token, weight.float() * scales
    group = 32 if kind == "groups of 32" else 128
    packed = torch.randint(-(2**31), 2**31, (outputs, inputs // 8)).int()
    scales = (torch.rand(outputs, inputs // group) / 128).half()
    zeros = torch.randint(-8, 8, scales.shape).to(torch.int8)
    nibbles = (packed[..., None] >> torch.arange(0, 32, 4) & 15).view(*scales.shape, group)
    weight = (nibbles - 8 - zeros[..., None]) * scales[..., None].float()
    return lambda x: (ops.weight_only_linear(x, packed, None, scales, zeros), x.float()), weight.flatten(1)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["groups of 128", "groups of 32", "float8 blocks", "float8 channels"])
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 4096), (1024, 14336), (18944, 1152)])
def test_real_widths_are_right_and_the_same_in_any_batch(device, dtype, kind, outputs, inputs):
    torch.manual_seed(0)
    with torch.device(device):
        multiply, weight = wide_product(kind, outputs, inputs, dtype)
        x = torch.randn(2200, inputs).to(dtype)
        out, rounded = multiply(x)
        assert_close(out, rounded @ weight.T)
        for rows in (1, 8, 9, 17, 33, 65, 129, 700):
            assert_same_bits(multiply(x[-rows:])[0], out[-rows:])


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("kind", ["groups of 128", "float8 blocks", "float8 channels"])
def test_real_experts_give_a_token_the_same_bits_in_any_batch(device, kind):
    def stack(outputs, inputs):
        if kind == "groups of 128":
            packed = torch.randint(-(2**31), 2**31, (64, outputs, inputs // 8)).int()
            return packed, torch.rand(64, outputs, inputs // 128) / 128
        grid = (outputs // 128, inputs // 128) if kind == "float8 blocks" else (outputs, 1)
        return torch.randn(64, outputs, inputs).to(FLOAT8), torch.rand(64, *grid) / 32

    torch.manual_seed(0)
    with torch.device(device):
        (w1, w1_scale), (w2, w2_scale) = stack(1536, 2048), stack(2048, 768)
        x = torch.randn(1100, 2048).bfloat16()
        weights, ids = torch.rand(1100, 64).topk(8)
    options = {"use_fp8_w8a8": w1.dtype == FLOAT8, "per_act_token_quant": kind == "float8 channels"}

    def last(rows):
        routing = weights[-rows:], ids[-rows:].int()
        return ops.quantized_experts(x[-rows:], w1, w2, *routing, w1_scale=w1_scale, w2_scale=w2_scale, **options)

    out = last(1100)
    assert out.isfinite().all()
    for rows in (1, 2, 3, 40, 100, 200, 300):
        assert_same_bits(last(rows), out[-rows:])


def test_round_rows_to_int8(rand, provider):
    x = rand(9, 300)
    codes, measures = ops.round_rows_to_int8(x, None, None, provider=provider)
    wide = x.cpu().float()
    scales = wide.abs().amax(1, keepdim=True) / 127
    assert torch.equal(codes.cpu(), (wide / scales).round().to(torch.int8))
    expected = torch.stack([scales[:, 0], (wide - scales * codes.cpu()).norm(dim=1), wide.norm(dim=1)], 1)
    torch.testing.assert_close(measures.cpu(), expected, rtol=1e-4, atol=0)
