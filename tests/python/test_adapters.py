"""InfiniCore's adapters, on the sizes and tolerances of its own test matrices, and on what those leave out."""

import random

import pytest
import torch

import tenon
from tenon.ops import RoPE, RopeAlgo

view = torch.from_dlpack
HALVES = [torch.float16, torch.bfloat16]
ROPE_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def on_the_device(device):
    torch.manual_seed(0)
    with torch.device(device):
        yield


def angles(positions, width, theta=10000.0):
    return positions.double()[..., None] * theta ** (-torch.arange(0, width, 2).double() / width)


def rotated(x, positions, algo, width):
    """By complex multiplication."""
    result = x.double().clone()
    neox = algo == RopeAlgo.GPT_NEOX
    real, imaginary = (
        (slice(0, width // 2), slice(width // 2, width)) if neox else (slice(0, width, 2), slice(1, width, 2))
    )
    turn = torch.exp(1j * angles(positions, width))[..., None, :]
    turned = torch.complex(result[..., real], result[..., imaginary]) * turn
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x.dtype)


def assert_rotated(actual, expected):
    tolerance = ROPE_TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def check_rope_module(shape, dtype, algo):
    x = torch.rand(shape).to(dtype)
    positions = torch.arange(shape[1], dtype=torch.int32).repeat(shape[0], 1)
    expected = rotated(x, positions, algo, 64)
    assert RoPE(1024, 10000.0, 64, device=x.device, dtype=dtype)(x, positions, algo=algo) is x
    assert_rotated(x, expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 10, 32, 64), (2, 2, 32, 64), (5, 10, 32, 64)], ids=str)
def test_matrix_rope(shape, dtype):
    check_rope_module(shape, dtype, RopeAlgo.GPT_NEOX)


@pytest.mark.parametrize("algo", RopeAlgo)
@pytest.mark.parametrize("dtype", ROPE_TOLERANCE, ids=str)
def test_rope_in_every_dtype_and_pairing(dtype, algo):
    check_rope_module((5, 10, 32, 64), dtype, algo)
    table = angles(torch.arange(100), 16)
    sin, cos = table.sin().to(dtype), table.cos().to(dtype)
    for leading, id_shape, id_type in [
        ((7,), (7,), torch.int64),
        ((2, 7), (7,), torch.uint8),
        ((2, 7), (2, 7), torch.int16),
    ]:
        x = torch.rand(*leading, 3, 40).to(dtype)[..., :16]
        before, ids = x.clone(), torch.randint(100, id_shape).to(id_type)
        expected = rotated(x, ids, algo, 16)
        assert_rotated(view(tenon.ops.rope(x, ids, sin, cos, algo)), expected)
        assert torch.equal(x, before)
        assert tenon.ops.rope(x, ids, sin, cos, algo, out=x) is x
        assert_rotated(x, expected)


def test_the_rope_module_can_rotate_part_of_a_head_into_another_tensor(device):
    x, out, positions = torch.rand(4, 2, 32), torch.empty(4, 2, 32), torch.tensor([9, 0, 900, 3])
    before = x.clone()
    RoPE(1024, 10000, 32, device, rotary_dim=8).forward(x, positions, out=out)
    assert_rotated(out, rotated(x, positions, RopeAlgo.GPT_NEOX, 8))
    assert torch.equal(x, before)


def place_drawn(logits, random_val, topp, topk, temperature):
    """The answer's place in descending order."""
    if topk == 1 or 0 in (topp, temperature, random_val):
        return 0
    ordered = logits.double().sort(descending=True).values
    sums = ((ordered - ordered[0]) / temperature).exp().cumsum(0)
    kept = sums[min(topk, len(sums)) - 1] if topk > 0 else sums[-1]
    return int(torch.searchsorted(sums, random_val * torch.minimum(kept, topp * sums[-1])))


@pytest.mark.parametrize("explicit", [False, True], ids=["returned", "out"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    ("size", "settings", "place"),
    [
        (512, (0.8, 0.8, 3, 0.5), 2),
        (4096, (0.05, 0.9, 5, 1.0), 0),
        (16384, (0.15, 0.85, 10, 2.0), 1),
        (512, (0.08, 0.0, 3, 0.5), 0),
        (4096, (0.5, 0.9, 1, 1.0), 0),
        (16384, (0.15, 0.0, 1, 2.0), 0),
        (32000, (0.08, 0.8, 50, 1.0), 3),
        (32000, (0.08, 1.0, 25, 1.0), 1),
    ],
)
def test_matrix_random_sample(size, settings, place, dtype, explicit):
    logits = (torch.randperm(size) * 1e-4).to(dtype)
    out = torch.tensor(-1, dtype=torch.int32) if explicit else None
    token = view(tenon.ops.random_sample(logits, *settings, out=out))
    assert (token.dtype, token.shape, place_drawn(logits, *settings)) == (torch.int32, (), place)
    assert token == logits.sort(descending=True, stable=True).indices[place]
    assert out is None or out == token


def test_random_sample_where_top_p_binds():
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    # The limit is 0.5 of all the mass, of which the second token keeps only 0.1.
    assert [int(view(tenon.ops.random_sample(logits, u, 0.5, 3, 1))) for u in (0.01, 0.79, 0.81, 0.99)] == [1, 1, 3, 3]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64], ids=str)
def test_random_sample_on_seeded_settings(dtype):
    draw = random.Random(0)
    for _ in range(60):
        logits = (torch.randn(draw.choice([1, 7, 300])) * 3).to(dtype)
        settings = draw.random(), draw.choice([0.1, 0.6, 1]), draw.choice([-1, 0, 2, 40]), draw.choice([1e-4, 0.7, 5])
        expected = logits.sort(descending=True, stable=True).indices[place_drawn(logits, *settings)]
        assert view(tenon.ops.random_sample(logits, *settings)) == expected


@pytest.mark.parametrize("settings", [(0.5, 0.9, 1, 1), (0.5, 0, 5, 1), (0.5, 0.9, 5, 0), (0, 0.9, 5, 1)], ids=str)
def test_every_greedy_case_reaches_argmax_for_every_output_type(device, settings):
    tenon.provider("argmax", name="always_3", device=device)(lambda input, dim: torch.tensor(3))
    tenon.provider("copy_", name="always_3", device=device)(lambda self, src: view(self).copy_(view(src)))
    logits = torch.tensor([0, 1, 1 + 1e-12, 0], dtype=torch.float64)
    for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64):
        out = torch.zeros((), dtype=torch.int64).to(dtype)
        assert tenon.ops.random_sample(logits, *settings, out=out).item() == 2
        assert tenon.ops.random_sample(logits, *settings, out=out, provider="always_3").item() == 3


@pytest.mark.parametrize("explicit", [False, True], ids=["fresh", "out"])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(1, 10, 7, 1), (8, 20, 4, 1), (2, 64, 6, 1), (4, 16, 3, 0)], ids=str)
def test_matrix_topksoftmax(sizes, dtype, explicit):
    tokens, experts, topk, norm = sizes
    x = (torch.arange(tokens * experts).view(tokens, experts) * 0.5).to(dtype)
    given = (torch.empty(tokens, topk), torch.empty(tokens, topk, dtype=torch.int32)) if explicit else (None, None)
    values, indices = map(view, tenon.ops.topksoftmax(*given, x, topk, norm))
    expected = x.float().softmax(-1).topk(topk).values
    torch.testing.assert_close(values, expected / (expected.sum(-1, True) if norm else 1), atol=1e-3, rtol=1e-3)
    assert (indices.dtype, indices.tolist()) == (
        torch.int32,
        [list(range(experts - 1, experts - 1 - topk, -1))] * tokens,
    )
    assert not explicit or values.data_ptr() == given[0].data_ptr()


def test_ties_in_routing_go_to_the_lower_id():
    _, indices = tenon.ops.topksoftmax(None, None, torch.tensor([[1.0, 2, 1, 2, 1], [0, 0, 0, 0, 0]]), 3)
    assert view(indices).tolist() == [[1, 3, 0], [0, 1, 2]]


def test_select_last_token_hidden_reads_its_offsets_at_each_call(rand):
    hidden, output = rand(2, 5, 6), rand(1, 3, 6)
    for offsets in ([0, 1, 7, 10], [0, 4, 5, 6]):
        tenon.ops.select_last_token_hidden_(output, hidden, torch.tensor(offsets, dtype=torch.int32))
        assert torch.equal(output[0], hidden.flatten(0, 1)[[end - 1 for end in offsets[1:]]])


def test_copy_converts_as_pytorch_does(rand, provider):
    for source in (rand(5, 1, 3).mT, torch.randint(-(2**40), 2**40, (3, 4)).T[:, :, None]):
        kinds = [*HALVES, torch.float32, torch.float64] if source.is_floating_point() else [torch.int8, torch.int64]
        for dtype in kinds:
            target = torch.zeros(len(source), 3, 2, dtype=dtype)
            assert torch.equal(tenon.ops.copy_(target, source, provider=provider), source.expand_as(target).to(dtype))


def test_a_bad_call_names_the_adapter_and_the_cause(device):
    x, ids, table = torch.ones(2, 3, 8), torch.zeros(2, dtype=torch.int32), torch.ones(5, 4)
    small = torch.zeros((), dtype=torch.int8)
    for call, cause in [
        (lambda: tenon.ops.rope(x, ids, table[:, :3], table), r"rope: sin_table must have shape \[5, 4\]"),
        (lambda: tenon.ops.rope(x, ids[:1], table, table), r"rope: pos_ids must have shape \[2\]"),
        (lambda: tenon.ops.rope(x, ids.float(), table, table), "rope: pos_ids must hold integers"),
        (lambda: tenon.ops.rope(x, ids, table, table, 2), "rope: algo must be"),
        (lambda: RoPE(8, 1e4, 16, device)(x, ids), r"RoPE: states must have shape \[2, 3, 16\]"),
        (lambda: RoPE(8, 1e4, 16, device, rotary_dim=18), "RoPE: rotary_dim must be even"),
        (lambda: RoPE(2**40, 1e4, 16, device), "RoPE: max_position_embeddings must be 1 to"),
        (lambda: tenon.ops.random_sample(x[0, 0], 1.5, 1, 2, 1), "random_sample: random_val must be 0 to 1"),
        (lambda: tenon.ops.random_sample(x[0, 0], 0.5, 1, 2, float("nan")), "random_sample: temperature"),
        (lambda: tenon.ops.random_sample(torch.ones(200), 0, 1, 2, 1, out=small), "int8, which cannot hold the token"),
        (lambda: tenon.ops.topksoftmax(None, None, x[0], 9), "topksoftmax: topk must be 1 to 8"),
        (lambda: tenon.ops.select_last_token_hidden(x[:1], x, ids[:1]), "hidden: input_offsets must describe"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
