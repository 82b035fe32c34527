import itertools
import random as seeded

import pytest
import torch
from kda_backends import CPU_FP32, CUDA_BF16, on, on_each_device
from kda_layer_judge import (
    assert_exact_to_rounding,
    assert_same_bits,
    captured,
    check,
    evaluate,
    in_float64,
    on_every_backend,
    poisoned_memory,
    random,
    run,
    threads,
)
from torch.nn import functional

from tercet.kda import UnsupportedError, short_convolution


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def reference(x, weight, bias=None, initial_state=None, output_final_state=False, cu_seqlens=None):
    batch, tokens, channels = x.shape
    width = weight.shape[1]
    spans = [(row, 0, tokens) for row in range(batch)]
    if cu_seqlens is not None:
        spans = [(0, *pair) for pair in itertools.pairwise(cu_seqlens.clamp(0, tokens).tolist())]
    y, states = torch.zeros_like(x), []
    for n, (row, start, end) in enumerate(spans):
        past = x.new_zeros(width - 1, channels) if initial_state is None else initial_state[n]
        window = torch.cat([past, x[row, start:end]])
        sums = sum(weight[:, k] * window[k : k + end - start] for k in range(width))
        y[row, start:end] = functional.silu(sums if bias is None else sums + bias)
        states.append(window[end - start :])
    return y, torch.stack(states) if output_final_state else None


def indices(backend, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=backend.device)


def make(backend, *, batch=1, tokens=9, channels=16, width=4, bounds=None, bias=True, states=True, weights=None):
    call = {"x": random(backend, batch, tokens, channels), "weight": random(backend, channels, width, dtype=weights)}
    if bias:
        call["bias"] = random(backend, channels, dtype=weights)
    if bounds is not None:
        call["cu_seqlens"] = indices(backend, bounds, torch.int32 if len(bounds) % 2 else torch.int64)
    if states:
        call["initial_state"] = random(backend, batch if bounds is None else len(bounds) - 1, width - 1, channels)
        call["output_final_state"] = True
    return call


CASES = {
    "plain": {"batch": 3, "tokens": 150, "bias": False, "states": False},
    "decode": {"batch": 35, "tokens": 1},
    "wide": {"batch": 2, "tokens": 21, "channels": 1064, "weights": torch.float32},
    "width-2": {"batch": 2, "tokens": 70, "width": 2, "weights": torch.float32},
    "width-3": {"batch": 2, "tokens": 70, "width": 3},
    "no-tokens": {"batch": 2, "tokens": 0},
    "packed": {"tokens": 300, "bounds": [0, 0, 1, 3, 6, 10, 10, 15, 31, 127, 129, 130, 255, 300, 300]},
    "padded": {"tokens": 280, "bounds": [40, 45, 130], "states": False},
}


@on_every_backend
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(backend, case):
    check(short_convolution, reference, make(backend, **CASES[case]))


@on_each_device
def test_random_packings_match_float64(backend):
    choose = seeded.Random(0)
    for _ in range(12):
        lengths = choose.choices([0, 1, 2, 3, 4, 5, 13, 30, 61, 126], k=choose.randint(2, 9))
        bounds = list(itertools.accumulate(lengths))
        shape = {"tokens": bounds[-1] + choose.choice([0, 3]), "width": choose.randint(2, 4), "bounds": bounds}
        check(short_convolution, reference, make(backend, **shape, channels=8, states=choose.random() < 0.7))


def test_reference_is_conv1d():
    call = make(CPU_FP32, batch=2, states=False)
    sums = functional.conv1d(functional.pad(call["x"].mT, (3, 0)), call["weight"][:, None], call["bias"], groups=16)
    torch.testing.assert_close(reference(**call)[0], functional.silu(sums).mT)


def test_cpu_takes_any_number_of_channels():
    check(short_convolution, reference, make(CPU_FP32, batch=2, channels=21))


@on_every_backend
def test_layouts_do_not_change_the_bits(backend):
    call = make(backend, batch=2, tokens=40)
    x, want = call["x"], run(short_convolution, call)
    for other in (
        {"x": torch.cat([x, x, x], -1)[..., 16:32]},
        {"x": torch.cat([x[..., :1], x], -1)[..., 1:]},
        {"x": x.transpose(0, 1).contiguous().transpose(0, 1)},
        {"x": x.mT.contiguous().mT, "weight": call["weight"].mT.contiguous().mT},
        {"initial_state": functional.pad(call["initial_state"].mT, (1, 0)).contiguous()[..., 1:].mT},  # FLA's
        {"x": torch._neg_view(-x), "bias": call["bias"].repeat_interleave(2)[::2]},
    ):
        assert_same_bits(run(short_convolution, call | other), want)
        with torch.no_grad():
            assert_same_bits(short_convolution(**call | other), (want["y"], want["final_state"]))


@on_each_device
def test_parameters_may_have_any_float_types(backend):
    call = make(backend)
    check(short_convolution, reference, call | {"weight": call["weight"].half(), "bias": call["bias"].float()})


@on_each_device
@pytest.mark.parametrize("used", [0, 1])
def test_either_output_alone_has_gradients(backend, used):
    call = make(backend, tokens=8, bounds=[0, 2, 8])
    check(lambda **x: short_convolution(**x)[used], lambda **x: reference(**x)[used], call)


@on_every_backend
def test_pieces_give_the_bits_of_the_whole(backend):
    call = make(backend, batch=2, tokens=150)
    state, pieces = call["initial_state"], []
    for piece in call["x"].split([1, 2, 0, 140, 1, 6], dim=1):
        y, state = short_convolution(**call | {"x": piece, "initial_state": state})
        pieces.append(y)
    assert_same_bits((torch.cat(pieces, 1), state), short_convolution(**call))


@on_each_device
@pytest.mark.parametrize("width", [2, 3, 4])
def test_bits_do_not_depend_on_neighbours_even_if_they_are_nan(backend, width):
    def results(x, state, **options):
        x, state = x.clone().requires_grad_(), state.clone().requires_grad_()
        outputs = short_convolution(**call | {"x": x, "initial_state": state}, **options)
        return *outputs, *torch.autograd.grad(outputs, (x, state), (x.detach(), state.detach()))

    call = make(backend, tokens=200, width=width)
    want = results(call["x"], call["initial_state"])
    x = functional.pad(call["x"], (0, 0, 127, 50), value=torch.nan)
    state = functional.pad(call["initial_state"], (0, 0, 0, 0, 1, 1), value=torch.nan)
    y, final, grad_x, grad_state = results(x, state, cu_seqlens=indices(backend, [0, 127, 327, 377]))
    assert_same_bits((y[:, 127:327], final[1:2], grad_x[:, 127:327], grad_state[1:2]), want)


@on_each_device
@pytest.mark.parametrize("width", [2, 3, 4])
def test_an_infinity_reaches_only_its_window(backend, width):
    call = make(backend, tokens=40, width=width)
    call["x"][0, 20, 5] = torch.inf
    got = run(short_convolution, call)
    assert (~got["y"].isfinite()).nonzero().tolist() == [[0, t, 5] for t in range(20, 20 + width)]
    assert (~got["dx"].isfinite()).nonzero().tolist() == [[0, t, 5] for t in range(21 - width, 20 + width)]


@on_each_device
def test_large_sums_saturate(backend):
    call = make(backend, tokens=40)
    check(short_convolution, reference, call | {"bias": call["bias"].sign() * 200})


@on_each_device
def test_gradients_repeat_on_any_number_of_threads(backend):
    call = make(backend, tokens=700, channels=200)
    with threads(1):
        want = run(short_convolution, call)
    with threads(3):
        assert_same_bits(run(short_convolution, call), want)


def serve(call, pool, **where):
    """Checks a call on a pool against one call of the plain function for each state."""
    x, weight, bias = call["x"], call["weight"], call["bias"]
    before = pool.clone()
    with poisoned_memory():
        y, none = short_convolution(x, weight, bias, cu_seqlens=call.get("cu_seqlens"), pool=pool, **where)
    assert none is None

    want_y, want_pool = torch.zeros_like(x), before.clone()
    values = {name: tensor.tolist() for name, tensor in where.items()}
    bounds = call["cu_seqlens"].tolist() if "cu_seqlens" in call else None
    for n, slots in enumerate(values["slots"]):
        row, start, end = (0, *bounds[n : n + 2]) if bounds else (n, 0, x.shape[1])
        drafts = isinstance(slots, list)
        accepted = values["num_accepted_tokens"][n] if "num_accepted_tokens" in values else 1
        own = slots if not drafts else slots[accepted - 1] if 1 <= accepted <= len(slots) else -1
        if not 0 <= own < len(before):
            continue
        first = values["initial_slots"][n] if "initial_slots" in values else own
        options = {"initial_state": before[first, None] if 0 <= first < len(before) else None}
        want_y[row, start:end] = short_convolution(x[row, None, start:end], weight, bias, **options)[0]
        for slot, stop in zip(slots, range(start + 1, end + 1), strict=False) if drafts else [(own, end)]:
            if 0 <= slot < len(before):
                piece = x[row, None, start:stop]
                want_pool[slot] = short_convolution(piece, weight, bias, **options, output_final_state=True)[1]
    assert_same_bits((y, pool), (want_y, want_pool))


@on_every_backend
@pytest.mark.parametrize("width", [2, 4])
def test_a_pool_is_updated_in_place(backend, width):
    pool = random(backend, 9, width - 1, 16)
    slots = indices(backend, [4, -1, 0, 7, -5, 2])
    serve(make(backend, batch=6, tokens=1, width=width), pool=pool, slots=slots)
    prefill = make(backend, tokens=330, width=width, bounds=[2, 127, 270, 272, 272, 273, 320])
    serve(prefill, pool=pool, slots=slots.long())
    serve(prefill, pool=pool, slots=slots, initial_slots=indices(backend, [8, 8, -1, 8, 1, 2]))


@on_each_device
def test_a_pool_may_have_any_strides(backend):
    call, slots = make(backend, batch=2, tokens=2), indices(backend, [3, 0, 1, 0])[::2]
    for view in (
        lambda memory: memory[:, 1:, :16],
        lambda memory: memory.flatten(1)[:, :64].view(5, 16, 4)[..., 1:].mT,
    ):
        memory = random(backend, 5, 4, 24)
        untouched = memory.clone()
        serve(call, pool=view(memory), slots=slots)
        view(untouched).copy_(view(memory))
        assert_same_bits(memory, untouched)


@on_every_backend
def test_each_draft_token_leaves_its_state(backend):
    pool = random(backend, 24, 3, 16)
    slots = torch.randperm(24)[:20].view(4, 5).to(backend.device)
    slots[2], slots[3, 3] = -1, -1
    accepted = indices(backend, [5, 1, 1, 3])
    for call in (make(backend, batch=4, tokens=5), make(backend, tokens=12, bounds=[0, 2, 2, 6, 11])):
        serve(call, pool=pool, slots=slots, num_accepted_tokens=accepted)
        serve(call, pool=pool, slots=slots)


@on(CUDA_BF16)
def test_wrong_indices_are_padding_on_a_gpu(backend):
    pool, call = random(backend, 6, 3, 16), make(backend, batch=3, tokens=2)
    slots = indices(backend, [2**32, 6, 1], torch.int64)
    serve(call, pool=pool, slots=slots, initial_slots=indices(backend, [0, 0, 6]))
    slots = indices(backend, [[0, 1], [2, 3], [4, 6]])
    serve(call, pool=pool, slots=slots, num_accepted_tokens=indices(backend, [0, 3, 1]))


@on(CUDA_BF16)
def test_wrong_boundaries_stay_in_bounds_on_a_gpu(backend):
    check(short_convolution, reference, make(backend, tokens=90, bounds=[-7, -2, 40, 2**40]))
    for bounds in ([90, 0], [0, 70, 20, 90], [50, -(2**31), 2**31 - 1, 3, 0]):
        run(short_convolution, make(backend, tokens=90, bounds=bounds))  # the results are undefined; the fences hold


@on(CUDA_BF16)
def test_a_graph_replays_with_other_boundaries_and_slots(backend):
    def step():
        y, state = short_convolution(**call)
        gradients = torch.autograd.grad(y, (call["x"], call["weight"]), call["x"].detach())
        with torch.no_grad():
            served, _ = short_convolution(call["x"], call["weight"], cu_seqlens=bounds, pool=pool, slots=slots)
        return y.detach(), state.detach(), *gradients, served

    call = make(backend, tokens=100, bounds=[0, 50, 100])
    call["x"].requires_grad_(), call["weight"].requires_grad_()
    bounds, pool, slots = call["cu_seqlens"], random(backend, 4, 3, 16), indices(backend, [0, 1])
    graph, results = captured(step)
    bounds.copy_(indices(backend, [0, 3, 80])), slots.copy_(indices(backend, [-1, 3]))
    before = pool.clone()
    graph.replay()
    after = pool.clone()
    pool.copy_(before)
    assert_same_bits((results, after), (step(), pool))


@on(CUDA_BF16)
def test_offsets_past_32_bits(backend):
    call = make(backend, tokens=66_000, channels=8, weights=torch.float32)
    spread = call["x"].new_empty(1, 66_000, 2**15)[..., :8].copy_(call["x"])
    assert_same_bits(run(short_convolution, call | {"x": spread}), run(short_convolution, call))
    want = reference(**call | in_float64(call))[0]
    assert_exact_to_rounding(short_convolution(**call | {"x": spread})[0], want)


@on(CUDA_BF16)
def test_many_long_tiles(backend):
    check(short_convolution, reference, make(backend, tokens=3000, channels=4096, bounds=[0, 1301, 1302, 2990]))


@on_each_device
def test_operators_pass_opcheck(backend):
    call = make(backend, bounds=[0, 4, 9])
    x, weight, bias, state = (call[name].requires_grad_() for name in ("x", "weight", "bias", "initial_state"))
    torch.library.opcheck(
        torch.ops.tercet.short_convolution.default, (x, weight, bias, state, call["cu_seqlens"], True)
    )
    update = (x.detach(), weight.detach(), None, None, state.detach(), indices(backend, [1]), None, None)
    torch.library.opcheck(torch.ops.tercet.short_convolution_update.default, update)


@on_each_device
def test_compiles_without_a_break(backend):
    compiled = torch.compile(short_convolution, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (9, 30):
        call = make(backend, tokens=tokens, bounds=[0, 4, tokens])
        assert_same_bits(evaluate(compiled, call), evaluate(short_convolution, call))
    pool, inputs, slots = random(backend, 3, 3, 16), (call["x"], call["weight"]), indices(backend, [2])
    want = pool.clone()
    assert_same_bits(
        (compiled(*inputs, pool=pool, slots=slots)[0], pool),
        (short_convolution(*inputs, pool=want, slots=slots)[0], want),
    )


POOL = {"initial_state": None, "output_final_state": False, "pool": torch.zeros(4, 3, 16)}
ONE, DRAFTS = torch.tensor([1]), torch.arange(9).view(1, 9) % 4
MISTAKES = [
    ({"x": [1.0]}, TypeError, "x must be a tensor, not list"),
    ({"weight": None}, TypeError, "weight must be a tensor"),
    ({"x": torch.zeros(9, 16)}, ValueError, r"x must have shape \[B, T, C\]"),
    ({"x": torch.zeros(1, 9, 16).double()}, UnsupportedError, "x is torch.float64"),
    ({"weight": torch.zeros(16, 5)}, ValueError, "W from 2 to 4"),
    ({"weight": torch.zeros(16, 1, 4)}, ValueError, r"weight must have shape \[C, W\]"),
    ({"weight": torch.zeros(8, 4)}, ValueError, r"weight must have shape \[C, W\] = \[16, 4\]"),
    ({"weight": torch.zeros(16, 4).int()}, ValueError, "weight must have a floating-point type"),
    ({"bias": torch.zeros(15)}, ValueError, r"bias must have shape \[C\] = \[16\]"),
    ({"initial_state": torch.zeros(1, 16, 4)}, ValueError, r"initial_state must have shape .* = \[1, 3, 16\]"),
    ({"initial_state": torch.zeros(1, 3, 16).half()}, ValueError, "initial_state must be float32, like x"),
    ({"cu_seqlens": torch.tensor([0.0, 9.0])}, ValueError, "cu_seqlens must be int32 or int64"),
    ({"cu_seqlens": torch.tensor([0])}, ValueError, r"cu_seqlens must have shape \[N \+ 1\]"),
    ({"cu_seqlens": torch.tensor([0, 10])}, ValueError, "9 tokens of x.*10 at entry 1"),
    ({"cu_seqlens": torch.tensor([5, 4])}, ValueError, "never decrease.*4 at entry 1"),
    ({"x": torch.zeros(2, 9, 16), "cu_seqlens": torch.tensor([0, 9])}, ValueError, "x must have a batch of 1"),
    ({"initial_slots": ONE}, ValueError, "need pool and slots"),
    ({"pool": POOL["pool"], "slots": ONE}, ValueError, "cannot go with it"),
    (POOL, TypeError, "slots must be a tensor"),
    (POOL | {"slots": ONE, "pool": None}, TypeError, "pool must be a tensor"),
    (POOL | {"slots": ONE, "pool": torch.zeros(4, 4, 16)}, ValueError, "pool must have shape"),
    (POOL | {"slots": ONE, "pool": torch.zeros(3, 16).expand(4, 3, 16)}, ValueError, "no stride of 0"),
    (POOL | {"slots": ONE, "bias": torch.zeros(16, requires_grad=True)}, ValueError, "no_grad"),
    (POOL | {"slots": torch.tensor([0, 1])}, ValueError, "slots must have shape"),
    (POOL | {"slots": ONE * 4}, ValueError, "slots must be negative or below the 4 slots"),
    (POOL | {"slots": ONE, "initial_slots": ONE * 4}, ValueError, "initial_slots must be negative or below"),
    (POOL | {"slots": ONE, "num_accepted_tokens": ONE}, ValueError, r"\[N, M\] beside num_accepted_tokens"),
    (POOL | {"slots": DRAFTS[:, :8]}, ValueError, "a column for each token"),
    (POOL | {"slots": DRAFTS[:, :8], "cu_seqlens": torch.tensor([0, 9])}, ValueError, "8 columns of slots; found 9"),
    (POOL | {"slots": DRAFTS, "num_accepted_tokens": ONE * 0}, ValueError, "between 1 and the 9 columns"),
]


@pytest.mark.parametrize(("change", "error", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_a_mistake_is_named_and_changes_nothing(change, error, message):
    with pytest.raises(error, match=message):
        short_convolution(**make(CPU_FP32) | change)
    assert not POOL["pool"].any()


@on(CUDA_BF16)
def test_a_gpu_names_its_limits(backend):
    with pytest.raises(ValueError, match="multiple of 8 channels"):
        short_convolution(**make(backend, channels=12))
    with pytest.raises(ValueError, match="cu_seqlens must be on the device of x"):
        short_convolution(**make(backend), cu_seqlens=torch.tensor([0, 9]))
