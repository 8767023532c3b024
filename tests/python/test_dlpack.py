"""How tensors, streams and mistakes cross into tenon.ops."""

import re

import numpy as np
import pytest
import torch

from tenon import ops


def test_numpy_arrays_are_used_in_place_and_results_convert_by_dlpack():
    storage = np.zeros((2, 6), np.float32)
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    ops.add(x, x, out=storage[:, ::2])
    assert storage.tolist() == [[0, 0, 2, 0, 4, 0], [6, 0, 8, 0, 10, 0]]
    assert np.from_dlpack(ops.argmax(x, 1)).tolist() == [2, 2]
    assert torch.from_dlpack(ops.add(x, torch.ones(3))).tolist() == (x + 1).tolist()


def test_a_call_like_an_earlier_one_sees_its_own_tensors_and_values(device):
    for alpha in (1, 2):
        for start in (0, 1, 0):
            x = torch.rand(20, device=device)[start : start + 16].view(2, 8)
            out = torch.empty(2, 4, device=device)
            ops.silu_and_mul(out, x)
            torch.testing.assert_close(
                ops.add(out, out, alpha=alpha), (1 + alpha) * x[:, :4].sigmoid() * x[:, :4] * x[:, 4:]
            )


class OnlyDunder:
    """A library that has no C exchange interface."""

    def __init__(self, tensor):
        self.__dlpack__ = lambda: torch.utils.dlpack.to_dlpack(tensor)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("by_handle", [False, True])
def test_cuda_calls_run_on_the_callers_stream(by_handle):
    x, out, stream = torch.zeros(8, device="cuda"), torch.zeros(8, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for value in (1, 2):  # The first pass loads the kernel, which waits for the device.
            torch.cuda._sleep(10**8)
            x.fill_(value)
            if by_handle:
                ops.add(OnlyDunder(x), OnlyDunder(x), out=OnlyDunder(out), stream=stream.cuda_stream)
            else:
                ops.add(x, x, out=out)
    stream.synchronize()
    assert out.tolist() == [4] * 8
    with pytest.raises(ValueError, match="other is on cpu, but the first tensor is on cuda"):
        ops.add(x, torch.zeros(8))


X = torch.ones(2, 4)
READ_ONLY = np.frombuffer(bytes(32), np.float32).reshape(2, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(X, X, torch.ones(3), 1e-6), "rms_norm: weight must have shape [4], got [3]"),
        (lambda: ops.rms_norm(X, X.half(), None, 1e-6), "rms_norm: out must be float16, got float32"),
        (lambda: ops.rms_norm(X, X, None, "small"), "rms_norm: epsilon has the wrong type: 'small'"),
        (lambda: ops.rms_norm(X, None, None, 1e-6), "rms_norm: input is required"),
        (lambda: ops.rms_norm(X, X, 1.0, 1e-6), "rms_norm: weight must be a tensor, got a number"),
        (lambda: ops.rms_norm(READ_ONLY, X, None, 1e-6), "rms_norm: out is written, but is read-only"),
        (
            lambda: ops.embedding(X.int(), np.ones((2, 2), np.float32), max_norm=1, norm_type=0),
            "norm_type must be positive",
        ),
        (lambda: ops.embedding(X.int(), READ_ONLY, max_norm=1), "max_norm writes weight"),
        (lambda: ops.linear([1.0], X), "linear: input must be a tensor that supports DLPack, got list"),
        (lambda: ops.linear(X, torch.tensor(1.0)), "linear: weight must have 2 dimensions"),
        (lambda: ops.add(X.cfloat(), X), "add: input has a dtype that Tenon lacks"),
        (lambda: ops.add(X.numpy()[::-1], X), "add: input has a negative stride"),
        (lambda: ops.add(X.int(), 0.5), "add: other does not fit int32"),
        (lambda: ops.add(X, X, out=3), "add: out must be a tensor"),
        (lambda: ops.add(X, X, stream=0), "add: stream is for GPU tensors"),
        (lambda: ops.add(X, X, provider="mine"), "add: 'mine' is no provider"),
        (lambda: ops.add(X, X, provider=17), "add has no provider on cpu in slot 17 (cudnn)"),
        (lambda: ops.argmax(torch.ones([1] * 7)), "argmax: input has 7 dimensions"),
        (lambda: ops.index_select(X, 0, torch.tensor([2])), "index_select: index 2 is out of range [0, 2)"),
        (lambda: ops.linear(X, torch.ones(4, 4).T, provider="native"), "needs last strides of 1"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_falling_back_to_the_reference_warns(caplog):
    assert ops.linear(X, torch.ones(4, 3).T).tolist() == [[4] * 3] * 2
    assert "so the slow reference runs it" in caplog.text


def test_an_output_that_overlaps_an_input_is_refused(device):
    a, index = torch.arange(4.0, device=device), torch.tensor([3, 2, 1, 0], device=device)
    square = a.view(2, 2)
    for call in (
        lambda: ops.add(a[:-1], a[:-1], out=a[1:]),
        lambda: ops.index_select(a, 0, index, out=a),
        lambda: ops.copy_(square, square.T),
        lambda: ops.silu_and_mul(a[2:], a),
    ):
        with pytest.raises(ValueError, match="is written, but shares memory with"):
            call()
    assert ops.add(a, a, out=a).tolist() == [0, 2, 4, 6]
    assert ops.copy_(square[:, 0], square[:, 1]).tolist() == [2, 6]


def test_attention_on_the_cpu_refuses_lengths_and_pages_that_are_out_of_range():
    q, cache = torch.ones(1, 3, 1, 8), torch.ones(1, 4, 1, 8)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32)

    for call in (
        lambda: ops.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=9),
        lambda: ops.flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=2),
        lambda: ops.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=2, block_table=ints([1])),
        lambda: ops.flash_attn_with_kvcache(q, cache, cache, cache_batch_idx=ints(-1)),
        lambda: ops.flash_attn_varlen_func(q[0], cache[0], cache[0], ints(0, 3), ints(0, 5), 3, 5),
        lambda: ops.flash_attn_varlen_func(q[0], cache[0], cache[0], ints(0, 3), ints(0, 4), 2, 4),
    ):
        with pytest.raises(ValueError, match="out of range"):
            call()
