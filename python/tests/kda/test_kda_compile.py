"""The registered operators: tracing, shapes without data, and their gradients."""

from unittest import mock

import pytest
import torch
from kda_backends import CPU_FP32, on_each_device
from kda_cases import NOTHING_FUSED, remembering, without
from kda_judge import INPUTS, assert_within_limits, evaluate, exact, keywords
from torch.fx.experimental.proxy_tensor import make_fx

from tercet.kda import _launch, _operators, chunk_kda, fused_recurrent_kda, gated_rms_norm, short_convolution

SMALL = {"heads": (2, 4), "sizes": (64, 64)}
EVERYTHING = remembering("everything", tokens=(70, 30), **SMALL)
NOTHING = remembering(
    "nothing", without("initial_state"), tokens=40, options=NOTHING_FUSED | {"output_final_state": False}, **SMALL
)
both_extremes = pytest.mark.parametrize("case", [EVERYTHING, NOTHING], ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@on_each_device
@both_extremes
@pytest.mark.parametrize("function", [chunk_kda, fused_recurrent_kda], ids=["chunk", "recurrent"])
def test_compiles_into_one_graph(backend, case, function):
    x = case.build(backend)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_within_limits(backend, evaluate(compiled, x), exact(x))


def test_inductor_serves_all_lengths_with_one_graph():
    compiled = torch.compile(chunk_kda, fullgraph=True, dynamic=True)
    for lengths, stance in (((70, 30, 5, 1, 1, 9), "default"), ((3, 90, 0, 50, 7), "fail_on_recompile")):
        x = remembering("", tokens=lengths, **SMALL).build(CPU_FP32)
        with torch.compiler.set_stance(stance):
            got = evaluate(compiled, x | {"cu_seqlens_cpu": x["cu_seqlens"].clone()})
        assert_within_limits(CPU_FP32, got, exact(x))


def test_intermediate_states_compile():
    call = keywords(remembering("", tokens=100, batch=2, **SMALL).build(CPU_FP32)) | {
        "return_intermediate_states": True
    }
    with torch.no_grad():
        got = torch.compile(chunk_kda, fullgraph=True, backend="aot_eager")(**call)
        torch.testing.assert_close(got, chunk_kda(**call), rtol=0, atol=0)


@on_each_device
@both_extremes
def test_opcheck(backend, case):
    x = case.build(backend)
    with mock.patch.object(_launch, "forward_as_given", wraps=_launch.forward_as_given) as forward:
        chunk_kda(**keywords(x))
    inputs, options = forward.call_args.args
    grad_state = x["grad_state"] if options.output_final_state else None
    call = _operators.join(inputs, options)
    structural = ("test_schema", "test_faketensor")
    torch.library.opcheck(
        torch.ops.tercet.kda_backward.default, (x["grad_o"], grad_state, *call), test_utils=structural
    )
    leaves = [t.requires_grad_() if isinstance(t, torch.Tensor) and t.is_floating_point() else t for t in call]
    torch.library.opcheck(torch.ops.tercet.kda_forward.default, tuple(leaves))


def test_the_operator_takes_the_arguments_that_the_first_release_exported():
    def exported(**call):
        stored_options = (None, 2, -5.0, 1, True, True, False, True, 64, None)
        return torch.ops.tercet.kda_forward(*(call[name] for name in INPUTS), call["cu_seqlens"], *stored_options)[:2]

    x = EVERYTHING.build(CPU_FP32)
    torch.testing.assert_close(evaluate(exported, x), evaluate(chunk_kda, x), rtol=0, atol=0)


@pytest.mark.parametrize("invariant", [False, True])
def test_batch_invariance_passes_through_the_operators(invariant):
    with mock.patch.object(_launch, "_run", wraps=_launch._run) as run:
        evaluate(chunk_kda, NOTHING.build(CPU_FP32) | {"batch_invariant": invariant})
    assert [call.args[2].batch_invariant for call in run.call_args_list] == [invariant] * 2


def test_meta_tensors_give_shapes():
    x = EVERYTHING.build(CPU_FP32)
    on_meta = evaluate(chunk_kda, {name: t.to("meta") if torch.is_tensor(t) else t for name, t in x.items()})
    assert {n: t.shape for n, t in on_meta.items()} == {n: t.shape for n, t in evaluate(chunk_kda, x).items()}


@pytest.mark.parametrize("pre_dispatch", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_a_tracer_sees_eager_calls(trains, pre_dispatch):
    call = keywords(NOTHING.build(CPU_FP32))
    taps, scale = torch.randn(4 * 64, 4), torch.randn(64)

    def layer(v):
        v = short_convolution(v.flatten(2), taps)[0].view_as(v)
        return gated_rms_norm(chunk_kda(**call | {"v": v})[0], v, scale)

    traced = make_fx(layer, pre_dispatch=pre_dispatch)(torch.zeros_like(call["v"], requires_grad=trains))
    assert torch.equal(traced(call["v"]), layer(call["v"]))
