import pytest
import torch
from kda_backends import CPU_FP32, CUDA_BF16, on, on_each_device
from kda_layer_judge import assert_same_bits, captured, check, evaluate, on_every_backend, random, run, threads
from torch.autograd import forward_ad
from torch.nn import functional

from tercet.kda import UnsupportedError, gated_rms_norm


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def reference(x, gate, weight, eps=1e-5, activation="sigmoid"):
    return functional.rms_norm(x, x.shape[-1:], weight, eps) * getattr(functional, activation)(gate)


def make(backend, *shape, weights=None):
    weight = random(backend, shape[-1], dtype=weights)
    return {"x": random(backend, *shape), "gate": random(backend, *shape) * 3, "weight": weight}


@on_every_backend
@pytest.mark.parametrize("activation", ["sigmoid", "silu"])
def test_matches_float64(backend, activation):
    for shape in ((2, 37, 3, 128), (5, 3, 256), (70, 96), (8,), (2, 1, 2, 3, 2, 64), (2, 0, 3, 40), (2, 0, 16)):
        call = make(backend, *shape, weights=torch.float32 if len(shape) % 2 else None)
        check(gated_rms_norm, reference, call | {"activation": activation})


def test_cpu_takes_any_head_size():
    check(gated_rms_norm, reference, make(CPU_FP32, 9, 21))


@on_each_device
def test_extremes(backend):
    call = make(backend, 5, 3, 64)
    check(gated_rms_norm, reference, call | {"eps": 0})
    check(gated_rms_norm, reference, call | {"x": call["x"] * 1e-3, "eps": 1e-3, "weight": call["weight"].half()})
    check(gated_rms_norm, reference, call | {"x": call["x"] * 1e12})
    check(gated_rms_norm, reference, call | {"x": call["x"] * 0})
    check(gated_rms_norm, reference, call | {"gate": call["gate"] * 100, "activation": "silu"})


@on_every_backend
def test_layouts_do_not_change_the_bits(backend):
    call = make(backend, 2, 9, 3, 32)
    want = run(gated_rms_norm, call)
    for relaid in (
        lambda x: torch.cat([x, x], 2)[:, :, 3:],
        lambda x: torch.cat([x, x], 1)[:, 9:],
        lambda x: torch.cat([x[..., :1], x], 3)[..., 1:],
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
    ):
        for name in ("x", "gate"):
            assert_same_bits(run(gated_rms_norm, call | {name: relaid(call[name])}), want)


@on_each_device
def test_the_gradient_of_a_sum_is_a_broadcast_one(backend):
    call = make(backend, 2, 5, 3, 32)
    y = gated_rms_norm(**call | {"x": call["x"].requires_grad_()})
    want = torch.autograd.grad(y, call["x"], torch.ones_like(y), retain_graph=True)
    assert_same_bits(torch.autograd.grad(y.sum(), call["x"]), want)


@on_each_device
def test_bits_do_not_depend_on_neighbours_even_if_they_are_nan(backend):
    def results(x, gate):
        x, gate = x.clone().requires_grad_(), gate.clone().requires_grad_()
        y = gated_rms_norm(x, gate, call["weight"])
        return y, *torch.autograd.grad(y, (x, gate), x.detach())

    call = make(backend, 70, 96)
    surrounded = (functional.pad(call[name], (0, 0, 21, 4), value=torch.nan) for name in ("x", "gate"))
    assert_same_bits([x[21:91] for x in results(*surrounded)], list(results(call["x"], call["gate"])))


@on_each_device
def test_gradients_repeat_on_any_number_of_threads(backend):
    call = make(backend, 300, 4, 128)
    with threads(1):
        want = run(gated_rms_norm, call)
    with threads(3):
        assert_same_bits(run(gated_rms_norm, call), want)


@on(CUDA_BF16)
def test_many_rows_and_offsets_past_32_bits(backend):
    call = make(backend, 66_000, 2, 72)
    call["x"] = call["x"].new_empty(66_000, 2, 2**14)[..., :72].copy_(call["x"])
    check(gated_rms_norm, reference, call)


@on(CUDA_BF16)
def test_a_graph_replays(backend):
    def step():
        y = gated_rms_norm(**call)
        return y.detach(), *torch.autograd.grad(y, list(call.values()), y.detach())

    call = {name: x.requires_grad_() for name, x in make(backend, 50, 3, 128).items()}
    graph, results = captured(step)
    call["x"].detach().normal_()
    graph.replay()
    assert_same_bits(results, step())


@on_each_device
def test_passes_opcheck_and_compiles_without_a_break(backend):
    leaves = [x.requires_grad_() for x in make(backend, 2, 5, 3, 16).values()]
    torch.library.opcheck(torch.ops.tercet.gated_rms_norm.default, (*leaves, 1e-5, True))
    compiled = torch.compile(gated_rms_norm, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (5, 9):
        call = make(backend, 2, tokens, 3, 16)
        assert_same_bits(evaluate(compiled, call), evaluate(gated_rms_norm, call))


def test_a_tangent_is_refused():
    call = make(CPU_FP32, 4, 16)
    with forward_ad.dual_level(), pytest.raises(UnsupportedError, match="gate has a tangent"):
        gated_rms_norm(**call | {"gate": forward_ad.make_dual(call["gate"], call["x"])})


MISTAKES = [
    ({"gate": None}, TypeError, "gate must be a tensor"),
    ({"gate": torch.zeros(4, 48)}, ValueError, r"one shape .* \[4, 3, 16\] and \[4, 48\]"),
    ({"gate": torch.zeros(4, 3, 16).half()}, ValueError, "gate must be float32, like x"),
    ({"x": torch.zeros(4, 3, 16).int()}, UnsupportedError, "x is torch.int32"),
    ({"weight": torch.zeros(48)}, ValueError, r"weight must have shape \[D\] = \[16\]"),
    (dict.fromkeys(("x", "gate", "weight"), torch.zeros(264)), ValueError, "D from 1 to 256"),
    ({"weight": torch.zeros(16, device="meta", requires_grad=True)}, ValueError, "weight must be on the device of x"),
    ({"eps": -1.0}, ValueError, "eps must be finite and not negative"),
    ({"eps": None}, TypeError, "eps must be a number"),
    ({"activation": "gelu"}, ValueError, "activation must be .* not 'gelu'"),
]


@pytest.mark.parametrize(("change", "error", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_named(change, error, message):
    with pytest.raises(error, match=message):
        gated_rms_norm(**make(CPU_FP32, 4, 3, 16) | change)
