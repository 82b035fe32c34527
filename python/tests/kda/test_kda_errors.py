"""A wrong call names its argument, and a call that only FLA can run says so before any work."""

import pickle
from unittest import mock

import pytest
import torch
from kda_backends import CPU_FP32, CUDA_BF16, on_each_device
from kda_cases import Case
from kda_judge import INPUTS, keywords
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

from tercet.kda import UnsupportedError, _launch, _native, chunk_kda, fused_recurrent_kda

both_functions = pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda], ids=["chunk", "recurrent"])
TENSORS = (*INPUTS, "cu_seqlens")


def good_call(backend=CPU_FP32, sizes=(64, 128)):
    return keywords(Case(tokens=(6, 4), heads=(2, 4), sizes=sizes).build(backend))


def assert_wrong(function, call, name, error=ValueError):
    with pytest.raises(error, match=rf"\b{name}\b") as caught:
        function(**call)
    assert not isinstance(caught.value, UnsupportedError)


def assert_unsupported(function, call, reason, name):
    with (
        mock.patch.object(_launch, "forward") as launch,
        pytest.raises(UnsupportedError, match=rf"\b{name}\b") as caught,
    ):
        function(**call)
    assert caught.value.reason == reason
    launch.assert_not_called()


@on_each_device
@both_functions
def test_wrong_shapes(backend, function):
    call = good_call(backend)
    for name, wrong in [
        ("q", call["q"][0]),
        ("q", call["q"][:, :, :0]),
        ("k", call["k"][:, :9]),
        ("k", call["k"][..., :32]),
        ("v", call["v"][:, :9]),
        ("v", call["v"][:, :, :3]),
        ("v", call["v"].flatten(2)),
        ("g", call["g"][:, :, :2]),
        ("g", call["g"][..., 0]),
        ("beta", call["beta"][:, :, :2]),
        ("beta", call["beta"][..., None]),
        ("A_log", call["A_log"][:2]),
        ("dt_bias", call["A_log"]),
        ("initial_state", call["initial_state"][:1]),
        ("initial_state", call["initial_state"].mT),
        ("cu_seqlens", call["cu_seqlens"][None]),
        ("cu_seqlens", call["cu_seqlens"][:1]),
    ]:
        assert_wrong(function, call | {name: wrong}, name)
    two_rows = {name: call[name].repeat_interleave(2, 0) for name in INPUTS[:5]}
    assert_wrong(function, call | two_rows, "cu_seqlens")


@on_each_device
@both_functions
def test_wrong_types_and_devices(backend, function):
    call = good_call(backend)
    for name in TENSORS:
        assert_wrong(function, call | {name: call[name].to(torch.int16)}, name)
        assert_wrong(function, call | {name: [1.0]}, name, TypeError)
        assert_wrong(function, call | {name: call[name].to("meta" if backend.device == "cpu" else "cpu")}, name)
    assert_wrong(function, call | {"g": None}, "g", TypeError)
    assert_wrong(function, call | {"cu_seqlens": call["cu_seqlens"].float()}, "cu_seqlens")


@both_functions
@pytest.mark.parametrize("values", [(1, 6, 10), (0, 6, 9), (0, 6, 11), (0, 11, 10), (0, -1, 10), (0, 2**32 + 6, 10)])
def test_wrong_boundaries_on_the_cpu(function, values):
    assert_wrong(function, good_call() | {"cu_seqlens": torch.tensor(values)}, "cu_seqlens")


@on_each_device
@both_functions
def test_wrong_host_copy_of_the_boundaries(backend, function):
    call = good_call(backend)
    for values in [(0, 6, 11), (-1, 6, 10), (0, 11, 10), (0, 10), (0.0, 6.0, 10.0)]:
        assert_wrong(function, call | {"cu_seqlens_cpu": torch.tensor(values)}, "cu_seqlens_cpu")
    assert_wrong(function, call | {"cu_seqlens_cpu": [0, 6, 10]}, "cu_seqlens_cpu", TypeError)
    assert torch.equal(function(**call, cu_seqlens_cpu=call["cu_seqlens"].cpu())[0], function(**call)[0])


@both_functions
@pytest.mark.parametrize("name", ["scale", "lower_bound"])
def test_options_that_are_not_numbers(function, name):
    call = good_call() | {"safe_gate": True}
    for value in ("a", [-1.0], -torch.ones(2), 1j):
        assert_wrong(function, call | {name: value}, name, TypeError)
    assert torch.equal(function(**call | {name: torch.tensor(-2)})[0], function(**call | {name: -2.0})[0])


@pytest.mark.parametrize("value", [64.0, "64", None])
def test_a_chunk_size_that_is_not_an_integer(value):
    assert_wrong(chunk_kda, good_call() | {"chunk_size": value}, "chunk_size", TypeError)


@both_functions
def test_forward_mode_differentiation_is_refused(function):
    call = good_call()
    with forward_ad.dual_level():
        function(**call)
        for name in INPUTS:
            dual = forward_ad.make_dual(call[name], torch.ones_like(call[name]))
            assert_unsupported(function, call | {name: dual}, "forward-ad", name)
    with pytest.raises(UnsupportedError, match="v has a tangent"):
        torch.func.jvp(lambda v: function(**call | {"v": v})[0], (call["v"],), (call["v"],))


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"chunk_size": 16}, "chunk_size"),
        ({"safe_gate": True, "lower_bound": None}, "lower_bound"),
        ({"safe_gate": True, "lower_bound": -5.5}, "lower_bound"),
        ({"safe_gate": True, "lower_bound": 0}, "lower_bound"),
        ({"allow_neg_eigval": True, "use_beta_sigmoid_in_kernel": False}, "allow_neg_eigval"),
        ({"transpose_state_layout": True}, "transpose_state_layout"),
        ({"return_intermediate_states": True}, "return_intermediate_states"),
        ({"use_graph": True, "max_num_seqs": 3}, "max_num_seqs"),
        ({"cu_seqlens_cpu": torch.tensor([0, 5, 10])}, "cu_seqlens_cpu"),
        ({"initial_state": torch.zeros(2, 4, 128, 64, dtype=torch.bfloat16)}, "initial_state"),
    ],
)
def test_wrong_options(options, name):
    assert_wrong(chunk_kda, good_call() | options, name)


@both_functions
@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("ssm_state_indices", torch.zeros(2), "serving-option"),
        ("num_accepted_tokens", torch.zeros(2), "serving-option"),
        ("inplace_final_state", True, "serving-option"),
        ("out", torch.zeros(2), "serving-option"),
        ("lower_bound", 0.0, "lower-bound"),
        ("lower_bound", torch.nan, "lower-bound"),
        ("A_log", torch.zeros(8), "padded-parameter"),
        ("k", torch.zeros(1, 10, 2, 64, dtype=torch.bfloat16), "mixed-dtypes"),
        ("v", torch.zeros(1, 10, 4, 128, dtype=torch.bfloat16), "mixed-dtypes"),
    ],
)
def test_unsupported_arguments(function, name, value, reason):
    assert_unsupported(function, good_call() | {name: value}, reason, name)


def test_unsupported_by_one_function():
    call = good_call()
    assert_unsupported(chunk_kda, call | {"cp_context": object()}, "cp-context", "cp_context")
    assert_unsupported(fused_recurrent_kda, call | {"beta": call["v"]}, "beta-per-channel", "beta")


@on_each_device
@both_functions
def test_unsupported_types_and_head_sizes(backend, function):
    on_cpu = backend.device == "cpu"
    for dtype in (torch.float64, torch.float16 if on_cpu else torch.float32):
        assert_unsupported(function, good_call(backend._replace(dtype=dtype)), "dtype", "q")
    refused_on_a_gpu = [(32, 64)] + [(128, 96), (192, 192)] * (function is fused_recurrent_kda)
    for sizes in [(257, 64), (64, 257)] + ([] if on_cpu else refused_on_a_gpu):
        assert_unsupported(function, good_call(backend, sizes), "head-size", "q")


@pytest.mark.parametrize(
    ("has_cuda", "capability", "hip", "cuda_error", "reason", "word"),
    [
        (False, (9, 0), None, "", "no-cuda-build", "build"),
        (True, (7, 5), None, "", "gpu", "Some GPU"),
        (True, (9, 0), "6.4", "", "gpu", "NVIDIA"),
        (True, (9, 0), None, "old driver", "driver", "old driver"),
    ],
)
def test_unsupported_machines(monkeypatch, has_cuda, capability, hip, cuda_error, reason, word):
    """The machines are simulated, and the tensors hold no data."""
    library = mock.Mock(**{"has_cuda.return_value": has_cuda, "cuda_error.return_value": cuda_error})
    call = good_call(CUDA_BF16._replace(device="cpu"))
    with FakeTensorMode():
        call |= {name: torch.empty(call[name].shape, dtype=call[name].dtype, device="cuda:0") for name in TENSORS}
    monkeypatch.setattr(_native, "library", lambda: library)
    monkeypatch.setattr(_native, "require_gpu", _native.require_gpu.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")
    monkeypatch.setattr(torch.version, "hip", hip)
    assert_unsupported(chunk_kda, call, reason, word)


def test_the_error_survives_pickling():
    error = pickle.loads(pickle.dumps(UnsupportedError("reason", "message")))
    assert (error.reason, str(error)) == ("reason", "message")
