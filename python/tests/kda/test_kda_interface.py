"""FLA's calling conventions, and life inside PyTorch."""

import functools
import inspect
from unittest import mock

import pytest
import torch
from kda_backends import CPU_FP32, CUDA_BF16, on, on_each_device, on_every_backend
from kda_cases import NOTHING_FUSED, remembering
from kda_judge import INPUTS, Verdict, assert_within_limits, evaluate, exact, keywords, limits, poisoned_memory, run
from torch.utils.checkpoint import checkpoint

from tercet.kda import _memory, _thirds, chunk_kda, fused_recurrent_kda, reference

both_functions = pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda], ids=["chunk", "recurrent"])

_SHARED = (
    "scale initial_state output_final_state use_qk_l2norm_in_kernel use_gate_in_kernel use_beta_sigmoid_in_kernel "
    "allow_neg_eigval"
)
FLA_ORDER = {
    chunk_kda: f"q k v g beta {_SHARED} safe_gate lower_bound disable_recompute return_intermediate_states "
    "state_v_first cu_seqlens cu_seqlens_cpu cp_context use_graph max_num_seqs",
    fused_recurrent_kda: f"q k v g beta A_log dt_bias {_SHARED} lower_bound state_v_first cu_seqlens",
}


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@both_functions
def test_parameters_are_in_the_order_of_fla(function):
    parameters = inspect.signature(function).parameters
    assert [n for n, p in parameters.items() if p.kind == p.POSITIONAL_OR_KEYWORD] == FLA_ORDER[function].split()
    assert {"A_log", "dt_bias"} <= set(parameters), "transformers drops the keywords that a signature does not name"


@both_functions
def test_defaults(function):
    x = remembering("", options=NOTHING_FUSED).build(CPU_FP32)
    tensors = [x[name] for name in INPUTS[:5]]
    o, state = function(*tensors)
    assert state is None
    assert_within_limits(CPU_FP32, {"o": o}, {"o": reference.recurrent_kda(*tensors, scale=128**-0.5)[0]})


@both_functions
def test_the_old_name_of_state_v_first(function):
    call = keywords(remembering("", sizes=(16, 8)).build(CPU_FP32))
    with pytest.deprecated_call(match="state_v_first") as caught:
        got = function(**call | {"state_v_first": False}, transpose_state_layout=True)
    assert caught[0].filename == __file__
    assert_same(got, function(**call))


@both_functions
def test_unknown_and_unused_keywords_are_ignored(function):
    call = keywords(remembering("", options=NOTHING_FUSED).build(CPU_FP32))
    unused = {"A_log": torch.ones(9), "dt_bias": torch.ones(9), "use_cache": True, "out": None}
    assert_same(function(**call | unused, inplace_final_state=False), function(**call))


@on_each_device
def test_decoding_takes_a_half_precision_state(backend):
    call = keywords(remembering("", tokens=3).build(backend))
    state = call.pop("initial_state").bfloat16()
    assert_same(
        fused_recurrent_kda(**call, initial_state=state), fused_recurrent_kda(**call, initial_state=state.float())
    )


@on_every_backend
def test_decoding_has_gradients(backend):
    x = remembering("", tokens=(5, 70)).build(backend)
    assert_within_limits(backend, run(fused_recurrent_kda, x), exact(x))


@on_every_backend
@pytest.mark.parametrize("chunk_size", [32, 64])
@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": 150, "batch": 2, "sizes": (128, 64)},
        {"tokens": (70, 0, 64, 1, 129), "sizes": (64, 128), "options": {"state_v_first": False, "lower_bound": None}},
    ],
    ids=["batch", "packed"],
)
def test_intermediate_states(backend, chunk_size, fields):
    call = keywords(remembering("", **fields).build(backend))
    call |= {"chunk_size": chunk_size, "return_intermediate_states": True}
    want_o, want_state, want_states = reference.chunked_kda(**call, dtype=torch.float64)
    variants = {"plain": {}}
    if "cu_seqlens" in call:
        variants |= {"host": {"cu_seqlens_cpu": call["cu_seqlens"].cpu()}, "graph": {"use_graph": True}}

    verdict = Verdict(limits(backend.dtype))
    for name, extra in variants.items():
        with torch.inference_mode(), poisoned_memory():
            o, state, states = chunk_kda(**call, **extra)
        assert states.dtype == backend.dtype
        if name == "graph":
            assert states.shape[1] == -(-264 // chunk_size) + 4
            states = states[:, : want_states.shape[1]]
        verdict.compare(name, {"o": o, "state": state}, {"o": want_o, "state": want_state})
        verdict.compare(f"{name} intermediate", {"state": states}, {"state": want_states})
    verdict.settle()


@on_each_device
def test_autocast_changes_nothing(backend):
    x = remembering("").build(backend)
    with torch.autocast(backend.device, torch.bfloat16 if backend.device == "cpu" else torch.float16):
        got = run(chunk_kda, x)
    assert_within_limits(backend, got, exact(x))


@on_each_device
def test_only_the_inputs_are_saved(backend):
    call = keywords(remembering("", tokens=(70, 30)).build(backend))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        chunk_kda(**call | {"q": call["q"].requires_grad_()})
    assert sorted(saved) == sorted(call[name].data_ptr() for name in (*INPUTS, "cu_seqlens"))


@pytest.mark.parametrize("name", INPUTS)
def test_one_input_alone_may_need_a_gradient(name):
    x = remembering("", sizes=(16, 16)).build(CPU_FP32)
    x[name].requires_grad_()
    torch.autograd.backward(chunk_kda(**keywords(x)), (x["grad_o"], x["grad_state"]))
    assert_within_limits(CPU_FP32, {f"d{name}": x[name].grad}, exact(x))


@on_each_device
def test_slices_of_one_projection_get_contiguous_gradients(backend):
    x = remembering("", tokens=70, batch=2, heads=(2, 2)).build(backend)
    thirds = torch.stack([x[name] for name in "qkv"], 2).requires_grad_().unbind(2)
    o, _ = chunk_kda(**keywords(x) | dict(zip("qkv", thirds, strict=True)))
    assert all(gradient.is_contiguous() for gradient in torch.autograd.grad(o, thirds, x["grad_o"]))


@on_each_device
def test_a_layers_thirds_get_their_gradients_in_one_tensor(backend):
    x = remembering("", tokens=70, batch=2, heads=(2, 2)).build(backend)
    thirds = _thirds.split(torch.stack([x[name] for name in "qkv"], 2).requires_grad_())
    o, _ = chunk_kda(**keywords(x) | dict(zip("qkv", thirds, strict=True)))
    got = torch.autograd.grad(o, thirds, x["grad_o"], retain_graph=True)
    want = evaluate(chunk_kda, x | {"grad_state": None})
    assert_same(got[0]._base, torch.stack([want["dq"], want["dk"], want["dv"]], 2))
    batched = torch.autograd.grad(o, thirds, torch.stack([x["grad_o"]] * 2), is_grads_batched=True)
    assert_same([gradient[1] for gradient in batched], got)


@on_each_device
def test_the_library_finds_its_own_workspace(backend):
    x = remembering("", tokens=(3,) * 40).build(backend)
    with mock.patch.object(_memory, "allocate", wraps=_memory.allocate) as allocate:
        got = evaluate(chunk_kda, x)
    assert [call for call in allocate.call_args_list if torch.uint8 in call.args[2:]] == []
    assert_same(got, run(chunk_kda, x))


@on(CUDA_BF16)
def test_a_workspace_that_does_not_fit_is_pytorchs_own_error(backend):
    x = remembering("", tokens=1 << 16, heads=(8, 8)).build(backend)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 6 * x["q"].nbytes  # for o and the gradients
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            evaluate(chunk_kda, x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert evaluate(chunk_kda, x)["dq"].isfinite().all()


def test_activation_checkpointing():
    x = remembering("", sizes=(16, 16)).build(CPU_FP32)
    assert_within_limits(CPU_FP32, evaluate(functools.partial(checkpoint, chunk_kda, use_reentrant=False), x), exact(x))


def test_a_second_derivative_is_an_error():
    call = keywords(remembering("", sizes=(16, 16)).build(CPU_FP32))
    q = call["q"].requires_grad_()
    (gradient,) = torch.autograd.grad(chunk_kda(**call)[0].square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(threads):
    x = remembering("", tokens=(70, 130), heads=(2, 4), sizes=(32, 32)).build(CPU_FP32)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        got = run(chunk_kda, x)
    finally:
        torch.set_num_threads(before)
    assert_within_limits(CPU_FP32, got, exact(x))
