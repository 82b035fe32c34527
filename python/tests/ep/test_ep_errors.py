"""Whatever goes wrong, every rank gets an error that names the rank and the cause."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ep_cases import make_pool
from ep_ranks import (
    DIED,
    GLOO,
    NCCL,
    NODES,
    PATIENCE_S,
    PEER,
    SHARED,
    on,
    on_each_device,
    on_every_transport,
    run_ranks,
    wait_for_all,
)

from tercet import ep
from tercet.ep import CommunicationError

SHORT_S = 1.0  # where the outcome is the same however late any rank is
TOGETHER_S = 10.0  # where two ranks must both arrive in time, and miss a third


def make_buffer(backend, ranks=3, **options):
    return ep.Buffer(**{"S": 4, "H": 128, "K": 2, "E": 6, "num_ep_ranks": ranks} | backend.options | options)


def hurry(buffer, seconds=SHORT_S):
    """Shortens the deadline only now, since processes may start seconds apart."""
    wait_for_all("made")
    channel = buffer._channel
    channel.group.timeout = channel.transport._timeout = seconds
    return buffer


def inputs(backend, tokens=4):
    ids = torch.arange(2 * tokens, dtype=torch.int32).view(tokens, 2) % 6
    return torch.ones(tokens, 128, dtype=torch.bfloat16, device=backend.device), None, ids.to(backend.device)


def round_trip(buffer, x, weights, ids):
    rows, _, _, plan = buffer.dispatch(x, weights, ids)
    sums = buffer.combine(plan, rows)[0]
    buffer.check()
    return sums


def assert_still_works(buffer, backend):
    assert (round_trip(buffer, *inputs(backend)) == 2).all()


def lose_rank_one(rank, backend, fate, call):
    buffer = make_buffer(backend)
    rows, _, _, plan = buffer.dispatch(*inputs(backend))
    buffer.check()
    hurry(buffer, TOGETHER_S)
    if rank == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if fate == "killed" else None
    # Ranks that share memory can see a death before their deadline.
    how = "(ended without finishing|did not reach)" if (backend, fate) == (SHARED, "killed") else "did not reach"
    with pytest.raises(CommunicationError, match=f"rank 1 {how} {call}") as caught:  # noqa: PT012
        buffer.dispatch(*inputs(backend)) if call == "dispatch" else buffer.combine(plan, rows)
        buffer.check()
    with pytest.raises(CommunicationError, match="make a new Buffer"):
        buffer.dispatch(*inputs(backend))
    return caught.value.ranks


@pytest.mark.parametrize(("fate", "call"), [("idle", "dispatch"), ("killed", "combine")])
@on(SHARED, GLOO, NODES, PEER, NCCL)
def test_a_missing_rank_is_named(backend, fate, call):
    results = run_ranks(3, backend, lose_rank_one, fate, call, may_die=[1])
    assert results == [(1,), DIED if fate == "killed" else None, (1,)]


def freeze_while_waiting(rank, backend):
    """Rank 1 has answered the roll call when it freezes, and the others come only then."""
    buffer = hurry(make_buffer(backend), TOGETHER_S / 2)
    store = dist.distributed_c10d._get_default_store()
    if rank == 1:
        roll_call = buffer._channel.transport._wire._roll_call

        def answer_and_freeze():
            type(roll_call).answer(roll_call)
            store.set("frozen", "")
            threading.Event().wait(PATIENCE_S)

        roll_call.answer = answer_and_freeze
        threading.Thread(target=buffer.dispatch, args=inputs(backend), daemon=True).start()
        return None
    while not store.check(["frozen"]):
        time.sleep(0.01)
    with pytest.raises(CommunicationError, match="rank 1 did not reach dispatch") as caught:
        buffer.dispatch(*inputs(backend))
    return caught.value.ranks


@on(NODES)
def test_a_rank_that_freezes_inside_a_collective_is_named(backend):
    assert run_ranks(3, backend, freeze_while_waiting) == [(1,), None, (1,)]


def be_late(rank, backend):
    buffer = hurry(make_buffer(backend, 2))
    if rank == 1:
        wait_for_all("gave up")
    with pytest.raises(CommunicationError, match=["rank 1 did not reach", "rank 0 has left"][rank]):
        round_trip(buffer, *inputs(backend))
    if rank == 0:
        wait_for_all("gave up")


@on_each_device
def test_a_late_rank_hears_that_the_others_gave_up(backend):
    run_ranks(2, backend, be_late)


def die_with_time_to_spare(rank, backend):
    buffer = make_buffer(backend, 2, timeout=1000)
    wait_for_all("made")
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(CommunicationError, match="rank 1 ended without finishing dispatch"):
        buffer.dispatch(*inputs(backend))


def test_a_dead_process_is_not_waited_for():
    run_ranks(2, SHARED, die_with_time_to_spare, may_die=[1])


def miss_the_first_call(rank, backend):
    buffer = hurry(make_buffer(backend, 2))
    if rank == 0:
        with pytest.raises(CommunicationError, match="rank 1 did not reach dispatch"):
            buffer.dispatch(*inputs(backend))


@on(GLOO, NCCL)
def test_the_very_first_collective_has_a_deadline_too(backend):
    run_ranks(2, backend, miss_the_first_call)


def retry_a_combine(rank, backend):
    buffer = make_buffer(backend)
    rows, _, _, plan = buffer.dispatch(*inputs(backend), zero_copy=True)
    with pytest.raises((TypeError, CommunicationError), match=r"hidden_nvsh must be torch\.bfloat16"):
        buffer.combine(plan, rows.float() if rank else rows, zero_copy=True)
    assert (buffer.combine(plan, rows, zero_copy=True)[0] == 2).all()


@on(SHARED, GLOO, NODES, NCCL)
def test_a_skipped_combine_leaves_the_rows_as_they_were(backend):
    run_ranks(3, backend, retry_a_combine)


def leave_early(rank, backend):
    buffer = make_buffer(backend, 2)
    if rank == 1:
        return buffer.destroy()
    with pytest.raises(CommunicationError, match="rank 1 has left"):
        round_trip(buffer, *inputs(backend))
    return None


@on_each_device
def test_a_destroyed_buffer_is_not_waited_for(backend):
    run_ranks(2, backend, leave_early)


def construct_without_rank_two(rank, backend):
    if rank != 2:
        with pytest.raises(CommunicationError, match=r"2 did not reach Buffer\(\)"):
            make_buffer(backend, timeout=SHORT_S)
    wait_for_all("tried")
    assert_still_works(make_buffer(backend), backend)


def test_a_rank_that_is_missing_at_construction_is_named_and_all_can_try_again():
    run_ranks(3, SHARED, construct_without_rank_two)


def disagree(rank, backend):
    changes = {"S": 5, "H": 256, "K": 0, "E": 9, "token_padding": 64, "tolerance": 0.1, "dtype": torch.float32}
    for name, value in changes.items():
        with pytest.raises(CommunicationError, match=f"{name}=.* on ranks 0, 2; {name}={value} on rank 1") as caught:
            make_buffer(backend, **({name: value} if rank == 1 else {}))
        assert caught.value.ranks == (1,)
    with pytest.raises(ValueError, match="num_ep_ranks is 2, but the group has 3"):
        make_buffer(backend, 2)
    layer = ep.MoE(16, 16 + 8 * rank, 4, 2, 8)
    with pytest.raises(CommunicationError, match="inner_size=16 on rank 0; inner_size=24 on rank 1"):
        layer(torch.ones(1, 16))
    with pytest.raises(CommunicationError, match="activation=situ_glu on rank 0"):
        ep.MoE(16, 16, 4, 2, 8, activation="swiglu" if rank else "situ_glu")(torch.ones(1, 16))
    layer = ep.MoE(16, 16, 4, 2, 8)
    layer(torch.ones(1, 16))
    error = pytest.raises((TypeError, CommunicationError), match=r"not torch\.float16")
    with error, torch.autocast("cpu", torch.float16, enabled=rank == 1):
        layer(torch.ones(1, 16))


def test_ranks_that_disagree_on_the_configuration_are_named():
    run_ranks(3, SHARED, disagree)


def bring_too_many_tokens(rank, backend):
    buffer = make_buffer(backend)
    with pytest.raises(
        ValueError if rank == 1 else CommunicationError, match="too many tokens: rank 1 has 5, and S is 4"
    ):
        round_trip(buffer, *inputs(backend, 5 if rank == 1 else 4))
    if backend != PEER:  # whose peers have queued the rest of the call already
        assert_still_works(buffer, backend)


@on_every_transport
def test_too_many_tokens_on_one_rank_fail_the_call_on_all(backend):
    run_ranks(3, backend, bring_too_many_tokens)


def send_a_bad_id(rank, backend):
    buffer = make_buffer(backend)
    for bad, asks in ((6, True), (-2, False), (2**31 - 1, True)):
        x, _, ids = inputs(backend)
        if rank == 2:
            ids[3, 1] = bad
        error = pytest.raises(ValueError, match=f"rank 2 sent token 3 to expert id {bad}, which is out of range")
        if backend.device == "cpu":
            with error:
                buffer.dispatch(x, None, ids)
        else:
            plan = buffer.dispatch(x, None, ids)[3]
            assert plan.load.sum() == 3 * 8 - 1
            with error:
                buffer.check() if asks else buffer.dispatch(*inputs(backend))
        assert_still_works(buffer, backend)


@on_every_transport
def test_an_id_out_of_range_is_named_on_every_rank(backend):
    run_ranks(3, backend, send_a_bad_id)


def make_different_calls(rank, backend):
    def two_plans():
        buffer = make_buffer(backend, 2)
        return buffer, *(buffer.dispatch(*inputs(backend)) for _ in range(2))

    buffer, first, _ = two_plans()
    with pytest.raises(CommunicationError, match=["rank 1 called combine while", "rank 0 called dispatch while"][rank]):  # noqa: PT012
        buffer.combine(first[3], first[0]) if rank else buffer.dispatch(*inputs(backend))
        buffer.check()
    buffer, *steps = two_plans()
    with pytest.raises(CommunicationError, match="disagree on the arguments of combine"):  # noqa: PT012
        buffer.combine(steps[rank][3], steps[rank][0])
        buffer.check()
    buffer, first, _ = two_plans()
    name, pool = ("gate", "up")[rank], make_pool((3, 8), torch.float32, rank, 2, backend.device)
    with pytest.raises(CommunicationError, match="disagree on the arguments of prefetch_weight"):  # noqa: PT012
        buffer.prefetch_weight(
            first[3], **{f"local_{name}_weight": pool[rank].clone(), f"{name}_prefetch_buffer": pool}
        )
        buffer.check()


@on_every_transport
def test_ranks_that_make_different_calls_are_named(backend):
    run_ranks(2, backend, make_different_calls)


def pass_bad_arguments(rank, backend):
    buffer = make_buffer(backend, 2)
    x, _, ids = inputs(backend)
    rows, _, _, plan = buffer.dispatch(x, None, ids)
    other_plan = make_buffer(backend, 2, E=8).dispatch(x, None, ids)[3]
    own, pool = x.new_zeros(3, 4, 4), x.new_zeros(2, 3, 4, 4)
    size = ep.buffer.get_vmm_granularity()
    rotated = ep.buffer.create_nvl_dist_tensor([3, size], x.dtype, rank, 2, local_first=True, device=backend.device)
    calls = {
        "local_first=True": lambda: buffer.prefetch_weight(
            plan, local_up_weight=rotated[:3], up_prefetch_buffer=rotated.view(2, 3, size)
        ),
        "hidden_sh must be torch.bfloat16, not torch.float32": lambda: buffer.dispatch(x.float(), None, ids),
        r"hidden_sh must be \[S, 128\], not \[4, 64\]": lambda: buffer.dispatch(x[:, :64], None, ids),
        "hidden_sh must be a tensor, not dict": lambda: buffer.dispatch({}, None, ids),
        "hidden_sh must be on": lambda: buffer.dispatch(x.to("meta"), None, ids),
        "topk_experts_sk must be a tensor, not None": lambda: buffer.dispatch(x),
        "route_weights_sk must be torch.float32": lambda: buffer.dispatch(x, ids, ids),
        r"tokens_per_expert must be \[6\]": lambda: buffer.dispatch(x, None, ids, ids[0]),
        "3 tokens, but the plan is for 4": lambda: buffer.dispatch(x[:3], plan=plan),
        "plan must be what dispatch returned": lambda: buffer.combine(None, rows),
        "plan comes from a Buffer with other sizes": lambda: buffer.combine(other_plan, rows),
        "hidden_nvsh must be \\[": lambda: buffer.combine(plan, rows[1:]),
        "the Buffer's own view": lambda: buffer.combine(plan, rows, zero_copy=True),
        "local_gate_weight must be a tensor": lambda: buffer.prefetch_weight(plan),
        "up_prefetch_buffer must be a tensor": lambda: buffer.prefetch_weight(plan, local_up_weight=own),
        r"must be \[2, 3, 4, 4\]": lambda: buffer.reduce_grad(plan, local_up_grad=own, up_reduce_buffer=pool[:, :2]),
        "must hold rank .'s 3 experts": lambda: buffer.reduce_grad(plan, local_up_grad=own[:2], up_reduce_buffer=pool),
        "must be contiguous": lambda: buffer.reduce_grad(plan, local_up_grad=own.mT, up_reduce_buffer=pool),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert_still_works(buffer, backend)


@on(SHARED, GLOO, PEER)
def test_a_bad_argument_on_every_rank_is_named_and_does_no_harm(backend):
    run_ranks(2, backend, pass_bad_arguments)


def fail_in_the_background(rank, backend):
    buffer = hurry(make_buffer(backend, 2))
    if rank == 0:
        event = buffer.dispatch(*inputs(backend), async_finish=True)[4]
        for ask in (event.wait, buffer.check):
            with pytest.raises(CommunicationError, match="rank 1 did not reach dispatch"):
                ask()


def test_an_asynchronous_failure_reaches_the_caller():
    run_ranks(2, SHARED, fail_in_the_background)


def interrupt_a_wait(rank, backend):
    buffer = make_buffer(backend, 2, timeout=1000)
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            buffer.dispatch(*inputs(backend))
            time.sleep(1000)


@on(SHARED, GLOO)
def test_ctrl_c_ends_a_wait(backend):
    run_ranks(2, backend, interrupt_a_wait)


def read_the_results_of_a_failed_step(rank, backend):
    buffer = hurry(make_buffer(backend, 2))
    if rank == 1:
        return
    graph, arguments = torch.cuda.CUDAGraph(), inputs(backend)
    with torch.cuda.graph(graph):
        rows, _, ends, plan = buffer.dispatch(*arguments)
        sums, weights, _ = buffer.combine(plan, rows, buffer.router_weight_buffer_view)
    graph.replay()
    assert not ends.any()
    assert sums.isnan().all()
    assert weights.isnan().all()
    with pytest.raises(CommunicationError, match="rank 1 did not reach dispatch"):
        buffer.check()


@on(PEER)
def test_a_failed_step_on_the_gpu_leaves_no_rows_and_no_numbers(backend):
    run_ranks(2, backend, read_the_results_of_a_failed_step)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"S": 0}, "S must be from 1"),
        ({"S": 4.0}, "S must be an integer"),
        ({"S": 2**30}, r"fewer than 2\^30 rows"),
        ({"K": 33}, "experts for each token must be from 1 to 32"),
        ({"num_ep_ranks": 2}, "init_process_group"),
        ({"num_sms": 0}, "num_sms"),
        ({"group": 4}, "group must be a process group"),
        ({"timeout": 0}, "timeout must be above 0"),
        ({"transport": "nvlink"}, "auto, memory, distributed"),
        ({"dtype": torch.float16}, "bfloat16 or torch.float32"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_buffer(SHARED, 1, **options)


@pytest.mark.parametrize("name", ["TERCET_EP_TIMEOUT", "TERCET_EP_TRANSPORT"])
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "soon")
    with pytest.raises(ValueError, match=name):
        make_buffer(SHARED, 1)
