"""Pools of states: slots, padding, drafts and saved prefixes."""

import itertools
import random
import runpy
from pathlib import Path

import pytest
import torch
from kda_backends import CPU_FP32, CUDA_BF16, on, on_each_device, on_every_backend
from kda_cases import PER_TOKEN, Case, add, boundaries, remembering
from kda_judge import INPUTS, Verdict, exact, keywords, limits, poisoned_memory

from tercet.kda import UnsupportedError, chunk_kda, fused_recurrent_kda, fused_recurrent_kda_fwd, prefill_kda

SMALL = {"heads": (1, 2), "sizes": (64, 64)}


def without_states(x):
    return {name: value for name, value in keywords(x).items() if name not in ("initial_state", "output_final_state")}


def prefill(x, pool, slots, **more):
    return prefill_kda(**without_states(x), pool=pool, slots=slots, **more)


def decode(x, pool, slots, **more):
    o, updated = fused_recurrent_kda_fwd(**without_states(x), initial_state=pool, ssm_state_indices=slots, **more)
    assert updated is pool
    return o


both_functions = pytest.mark.parametrize("serve", [prefill, decode])


def make_pool(x, size):
    """Its slots lie apart, as in a server's pages."""
    state = x["initial_state"][0]
    generator = torch.Generator(state.device).manual_seed(7)
    return (0.1 * torch.randn(size, 2, *state.shape, generator=generator, device=state.device))[:, 1]


def indices(x, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=x["q"].device)


def exact_prefix(x, start, tokens, state):
    part = {name: x[name][:, start : start + tokens] for name in PER_TOKEN}
    return exact(x | part | {"cu_seqlens": None, "initial_state": state[None]}, gradients=False)


def assert_others_untouched(pool, before, written):
    others = [slot for slot in range(len(pool)) if slot not in written]
    assert torch.equal(pool[others], before[others])


@on_every_backend
@both_functions
@pytest.mark.parametrize("v_first", [True, False], ids=["value_first", "key_first"])
def test_a_pool_gives_the_bits_of_the_plain_call(backend, serve, v_first):
    x = remembering("", tokens=(70, 1, 0, 33), sizes=(64, 128), options={"state_v_first": v_first}).build(backend)
    pool, slots = make_pool(x, 9), [8, 0, 3, 5]
    before = pool.clone()
    plain = chunk_kda if serve is prefill else fused_recurrent_kda
    want_o, want_states = plain(**keywords(x) | {"initial_state": before[slots]})
    with poisoned_memory():
        o = serve(x, pool, indices(x, slots, torch.int64 if v_first else torch.int32))
    assert torch.equal(o, want_o)
    assert torch.equal(pool[slots], want_states)
    assert_others_untouched(pool, before, slots)


@on_each_device
@both_functions
def test_padding_touches_no_state_and_gets_zeros(backend, serve):
    # The empty sequences name a slot that another is using, as engines' padding does.
    x = remembering("", tokens=(20, 0, 40, 0, 17), **SMALL).build(backend)
    x["v"][:, :20] = x["v"][:, 60:] = torch.nan
    pool, out = make_pool(x, 4), torch.full_like(x["v"], torch.nan)
    before = pool.clone()
    assert serve(x, pool, indices(x, [-1, 2, 2, 2, -7]), out=out) is out
    assert not out[:, :20].any()
    assert not out[:, 60:].any()
    got = {"o": out[:, 20:60], "state": pool[2:3]}
    Verdict(limits(backend.dtype)).compare("real", got, exact_prefix(x, 20, 40, before[2])).settle()
    assert_others_untouched(pool, before, [2])


@on_each_device
def test_prefill_starts_from_a_cached_slot_or_from_zero(backend):
    x = remembering("", tokens=(30, 30, 30, 0), **SMALL).build(backend)
    pool = make_pool(x, 6)
    pool[:4] = torch.nan
    before = pool.clone()
    o = prefill(x, pool, indices(x, [0, 1, 2, 3]), initial_slots=indices(x, [5, -1, 5, 4]))
    starts = torch.stack([before[5], torch.zeros_like(before[5]), before[5], before[4]])
    want = exact(x | {"initial_state": starts}, gradients=False)
    Verdict(limits(backend.dtype)).compare("prefill", {"o": o, "state": pool[:4]}, want).settle()
    assert torch.equal(pool[4:], before[4:])


def check_saves(backend, case, positions):
    x = case.build(backend)
    sequences, columns = len(positions), len(positions[0])
    save_slots = torch.arange(sequences, sequences * (columns + 1), device=backend.device).view(sequences, columns)
    pool = make_pool(x, sequences * (columns + 1))
    before = pool.clone()
    with poisoned_memory():
        o = prefill(x, pool, indices(x, range(sequences)), save_positions=indices(x, positions), save_slots=save_slots)

    verdict = Verdict(limits(backend.dtype))
    want = exact(x | {"initial_state": before[:sequences]}, gradients=False)
    verdict.compare("whole", {"o": o, "state": pool[:sequences]}, want)
    for sequence, start in enumerate(x["cu_seqlens"].tolist()[:-1]):
        state, reached = before[sequence], 0
        for position, slot in sorted(zip(positions[sequence], save_slots[sequence].tolist(), strict=True)):
            if position < 0:
                assert torch.equal(pool[slot], before[slot])
                continue
            state, reached = exact_prefix(x, start + reached, position - reached, state)["state"][0], position
            verdict.compare(f"sequence {sequence} at {position}", {"state": pool[slot]}, {"state": state})
    verdict.settle()


@on_every_backend
def test_states_are_saved_at_any_position(backend):
    positions = [[100, 0, 16, 17, 17, 31], [-1, 64, 5, 48, -1, 63], [0, -1, -1, -1, -1, -1]]
    check_saves(backend, remembering("", tokens=(100, 64, 0), heads=(1, 2), sizes=(128, 64)), positions)


@on_each_device
def test_more_saves_than_a_warp_has_lanes(backend):
    check_saves(backend, remembering("", tokens=(90,), **SMALL), [random.Random(0).sample(range(91), 40)])


@on(CUDA_BF16)
def test_saves_in_a_sequence_that_is_split_in_place(backend):
    # The pieces of 3,072 tokens are 768 long.
    case = Case(tokens=(3072, 50), changes=(add(g=-12, beta=-3),), **SMALL)
    check_saves(backend, case, [[0, 767, 768, 769, 1536, 3071, 3072], [50, 3, -1, -1, -1, -1, -1]])


@on_every_backend
def test_drafts_are_verified_and_the_last_accepted_state_is_kept(backend):
    drafts, chance = 4, random.Random(1)
    x = remembering("", tokens=(drafts,) * 3, **SMALL).build(backend)
    pool, slots = make_pool(x, 13), indices(x, [[9, 2, 7, 4], [-1] * drafts, [0, 11, 5, 3]])
    untouched, accepted = pool.clone(), [1, 1, 1]
    kept = {0: pool[9].double(), 2: pool[0].double()}
    verdict = Verdict(limits(backend.dtype))
    for step in range(4):
        lengths = (drafts, 2, chance.randint(1, drafts))
        fresh = remembering("", tokens=lengths, seed=step + 1, **SMALL).build(backend)
        x |= {name: fresh[name] for name in (*PER_TOKEN, "cu_seqlens")}
        o = decode(x, pool, slots, num_accepted_tokens=indices(x, accepted))
        accepted = [chance.randint(1, length) for length in lengths]
        assert not o[:, drafts : drafts + 2].any()
        for sequence, start in ((0, 0), (2, drafts + 2)):
            want = exact_prefix(x, start, lengths[sequence], kept[sequence])
            verdict.compare(f"step {step}", {"o": o[:, start : start + lengths[sequence]]}, want)
            kept[sequence] = exact_prefix(x, start, accepted[sequence], kept[sequence])["state"][0]
            got = pool[slots[sequence, accepted[sequence] - 1]]
            verdict.compare(f"step {step}", {"state": got}, {"state": kept[sequence]})
    verdict.settle()
    assert_others_untouched(pool, untouched, slots.flatten().tolist())


@on_each_device
def test_prefill_in_pieces_agrees_with_one_go(backend):
    x = remembering("", tokens=200, **SMALL).build(backend)
    whole_o, whole_state = chunk_kda(**keywords(x))

    def in_pieces(*cuts):
        pool, slot = x["initial_state"].clone(), indices(x, [0])
        parts = [{name: x[name][:, a:b] for name in PER_TOKEN} for a, b in itertools.pairwise([0, *cuts, 200])]
        return {"o": torch.cat([prefill(x | part, pool, slot) for part in parts], 1), "state": pool}

    torch.testing.assert_close(in_pieces(16, 96), {"o": whole_o, "state": whole_state}, rtol=0, atol=0)
    Verdict(limits(backend.dtype)).compare("anywhere", in_pieces(7, 101), exact(x, gradients=False)).settle()


@on_each_device
def test_decoding_without_indices(backend):
    x = remembering("", tokens=3, batch=2, **SMALL).build(backend)
    want, out = fused_recurrent_kda(**keywords(x)), torch.empty_like(x["v"])
    apart = fused_recurrent_kda_fwd(**keywords(x), inplace_final_state=False, out=out)
    assert apart[0] is out
    in_place = fused_recurrent_kda_fwd(**keywords(x))
    assert in_place[1] is x["initial_state"]
    torch.testing.assert_close([apart, in_place], [want, want], rtol=0, atol=0)


@on_each_device
@both_functions
def test_compiled_converted_and_recording_calls_update_the_pool_alike(backend, serve):
    x = remembering("", tokens=(20, 5), **SMALL).build(backend)
    slots, want_pool = indices(x, [2, 0]), make_pool(x, 3)
    want = serve(x, want_pool, slots)
    torch.compiler.reset()
    for function, changes in (
        (torch.compile(serve, fullgraph=True, backend="aot_eager"), {}),
        (serve, {"g": x["g"].double(), "k": x["k"].mT.contiguous().mT}),
        (serve, {"A_log": x["A_log"].clone().requires_grad_()}),
    ):
        pool = make_pool(x, 3)
        o = function(x | changes, pool, slots)
        assert not o.requires_grad
        got = {"o": o, "state": pool}
        Verdict(limits(backend.dtype)).compare("", got, {"o": want.double(), "state": want_pool.double()}).settle()


@on_each_device
@both_functions
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_may_be_an_input(backend, serve, name):
    x = remembering("", tokens=(40, 30), heads=(1, 1), sizes=(128, 128)).build(backend)
    more = {"save_positions": indices(x, [[21], [3]]), "save_slots": indices(x, [[2], [3]])} if serve is prefill else {}
    pool, want_pool, slots = make_pool(x, 4), make_pool(x, 4), indices(x, [0, 1])
    threads = torch.get_num_threads()
    torch.set_num_threads(8)  # so that several share a head
    try:
        want = serve(x, want_pool, slots, **more)
        assert serve(x, pool, slots, out=x[name], **more) is x[name]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(x[name], want)
    assert torch.equal(pool, want_pool)


def test_decoding_reads_the_old_name_of_the_states_layout():
    x = remembering("", tokens=(3, 1), **SMALL).build(CPU_FP32)
    slots = indices(x, [0, 1])
    want = decode(x | {"state_v_first": True}, make_pool(x, 2), slots)
    with pytest.warns(DeprecationWarning, match="transpose_state_layout") as warned:
        got = decode(x | {"state_v_first": False}, make_pool(x, 2), slots, transpose_state_layout=True)
    assert torch.equal(got, want)
    assert warned[0].filename == __file__


def test_only_a_server_may_pass_no_sequences():
    x = remembering("", tokens=(0,), **SMALL).build(CPU_FP32)
    pool, x = make_pool(x, 1), x | {"cu_seqlens": indices(x, [0])}
    assert prefill(x, pool, indices(x, [])).shape == x["v"].shape
    for function in (chunk_kda, fused_recurrent_kda):
        with pytest.raises(ValueError, match="N positive"):
            function(**without_states(x))


@on_each_device
def test_opcheck(backend):
    x = remembering("", tokens=(20, 5), **SMALL).build(backend)
    x["initial_state"] = make_pool(x, 3)
    slots = (indices(x, [2, 0]), None, None, indices(x, [[7], [-1]]), indices(x, [[1], [-1]]))
    options = (None, 2, -5.0, 1, True, True, False, False, 64, None)
    arguments = (torch.zeros_like(x["v"]), *slots, *(x[name] for name in INPUTS), x["cu_seqlens"], *options)
    torch.library.opcheck(torch.ops.tercet.kda_serve.default, arguments)


@on(CUDA_BF16)
@both_functions
def test_a_graph_replays_with_other_slots_and_lengths(backend, serve):
    x = remembering("", tokens=(40, 30, 30), **SMALL).build(backend)
    pool, slots = make_pool(x, 5), indices(x, [0, 1, 2])
    serve(x, pool, slots)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = serve(x, pool, slots)
    slots.copy_(indices(x, [4, -1, 1]))
    x["cu_seqlens"].copy_(boundaries((3, 20, 66), "cuda"))
    want_pool = pool.clone()
    want = serve(x, want_pool, slots)
    graph.replay()
    assert torch.equal(o, want)
    assert torch.equal(pool, want_pool)


@on(CUDA_BF16)
def test_senseless_indices_on_a_gpu_touch_nothing(backend):
    x = remembering("", tokens=(20, 3), **SMALL).build(backend)
    pool = make_pool(x, 9)
    before, inner, far = pool.clone(), pool[3:6], 2**32 + 1
    assert not prefill(x, inner, indices(x, [3, far], torch.int64)).any()
    assert not decode(x, inner, indices(x, [[0, 1], [1, 2]]), num_accepted_tokens=indices(x, [0, 3])).any()
    assert torch.equal(pool, before)
    saves = {
        "save_positions": indices(x, [[21, far], [1, 2]], torch.int64),
        "save_slots": indices(x, [[2, 2], [3, -2]]),
    }
    prefill(x, inner, indices(x, [0, 1]), **saves)
    decode(x, inner, indices(x, [[0, 3], [1, -5]]))
    assert_others_untouched(pool, before, [3, 4])


@pytest.mark.parametrize(
    ("serve", "changes", "error", "name"),
    [
        (prefill, {"slots": torch.tensor([0, 3])}, ValueError, "slots"),
        (prefill, {"slots": torch.tensor([0])}, ValueError, "slots"),
        (prefill, {"slots": torch.tensor([[0], [1]])}, ValueError, "slots"),
        (prefill, {"slots": torch.tensor([0.0, 1.0])}, ValueError, "slots"),
        (prefill, {"slots": [0, 1]}, TypeError, "slots"),
        (prefill, {"slots": None}, TypeError, "slots"),
        (prefill, {"initial_slots": torch.tensor([0, 9])}, ValueError, "initial_slots"),
        (prefill, {"save_positions": torch.tensor([[1], [1]])}, ValueError, "save_slots"),
        (prefill, {"save_slots": torch.tensor([[2], [-1]])}, ValueError, "save_positions"),
        (prefill, dict.fromkeys(("save_positions", "save_slots"), torch.tensor([[-1], [2]])), ValueError, "length"),
        (prefill, {"pool": torch.zeros(3, 2, 64, 32)}, ValueError, "initial_state"),
        (prefill, {"pool": torch.zeros(3, 2, 64, 64, dtype=torch.bfloat16)}, UnsupportedError, "float32"),
        (prefill, {"out": torch.zeros(1, 4, 2, 32)}, ValueError, "out"),
        (decode, {"pool": None}, TypeError, "states"),
        (decode, {"slots": torch.tensor([[0, 1], [2, -1]])}, ValueError, "column"),
        (decode, {"num_accepted_tokens": torch.tensor([1, 0])}, ValueError, "num_accepted_tokens"),
        (decode, {"num_accepted_tokens": torch.tensor([2, 1])}, ValueError, "num_accepted_tokens"),
        (decode, {"inplace_final_state": False}, UnsupportedError, "inplace_final_state"),
    ],
)
def test_a_wrong_call_names_its_fault_and_changes_no_state(serve, changes, error, name):
    x = remembering("", tokens=(3, 1), **SMALL).build(CPU_FP32)
    pool = make_pool(x, 3)
    before = pool.clone()
    with pytest.raises(error, match=rf"\b{name}\b"):
        serve(x, **{"pool": pool, "slots": torch.tensor([0, 1])} | changes)
    assert torch.equal(pool, before)


@on_each_device
def test_the_example_of_a_server(backend, capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "kda_serving.py"))["main"](backend.device)
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(errors) == 3
    assert max(errors) < 1e-2  # between two results in bfloat16, each within 5e-3 of the exact one
