"""Dispatch of FP8 values with a scale for every 128."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from ep_cases import CASES
from ep_ranks import GLOO, GPU_NODES, NCCL, NODES, PEER, SHARED, fill_new_tensors_with_nan, on, run_ranks

from tercet import ep


def quantise(x):
    """By powers of two, so that the values times their scales are exact in bfloat16."""
    blocks = x.float().unflatten(1, (-1, 128))
    scales = 2.0 ** torch.randint(-6, 6, blocks.shape[:2], device=x.device)
    return (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales


def restore(values, scales):
    return (values.float().unflatten(1, (-1, 128)) * scales[..., None]).flatten(1).bfloat16()


def send_every_case(rank, backend):
    fill_new_tensors_with_nan()
    torch.manual_seed(rank)
    for index, given in enumerate(CASES):
        case = dataclasses.replace(given.for_ranks(dist.get_world_size()), width=(128, 384, 2176, 7168)[index % 4])
        buffer = case.buffer(backend, **({"B": 2} if index == 0 else {}))
        x, ids, weights = (t.to(backend.device) for t in case.inputs(rank))
        values, scales = quantise(x)
        expected, expected_weights, ends, _ = buffer.dispatch(restore(values, scales), weights, ids)
        used, modes = int(ends[-1]), {"zero_copy": index % 2 == 1, "async_finish": index % 3 == 1}

        buffer.hidden_nvsh_buffer_view.fill_(torch.nan)
        rows, row_weights, _, plan, *event = buffer.dispatch((values, scales.T.contiguous().T), weights, ids, **modes)
        if event:
            event[0].wait()
        assert [(r.dtype, r.shape[1], r.is_contiguous()) for r in rows] == [
            (t.dtype, t.shape[1], True) for t in (values, scales)
        ]
        assert (rows[0].data_ptr() == buffer.hidden_nvsh_buffer_view.data_ptr()) == modes["zero_copy"]
        assert torch.equal(restore(*(r[:used] for r in rows)), expected[:used]), case.name
        assert torch.equal(row_weights[:used], expected_weights[:used])
        assert not rows[1][:used][row_weights[:used] == 0].any()

        again = buffer.dispatch((values, -scales), plan=plan, zero_copy=not modes["zero_copy"])[0]
        assert torch.equal(restore(*(r[:used] for r in again)), -expected[:used]), case.name
        assert torch.equal(buffer.combine(plan, restore(*again))[0], -buffer.combine(plan, expected)[0])
        buffer.check()


@on(SHARED, GLOO, NODES, PEER, NCCL, GPU_NODES)
def test_values_and_scales_land_where_bfloat16_rows_do(backend):
    run_ranks(3, backend, send_every_case)


def mix_types(rank, backend):
    buffer, x = ep.Buffer(2, 128, 1, 2, 2, device="cpu"), torch.ones(2, 128).bfloat16()
    with pytest.raises(ep.CommunicationError, match="disagree on the arguments of dispatch"):
        buffer.dispatch(quantise(x) if rank else x, None, torch.zeros(2, 1).int())


def test_ranks_must_agree_on_the_type():
    run_ranks(2, SHARED, mix_types)


@pytest.mark.parametrize(
    ("width", "change", "message"),
    [
        (128, lambda values, _: values, "need their scales"),
        (128, lambda values, _: (values,), "not 1 items"),
        (128, lambda values, scales: (values.float(), scales), "float8_e4m3fn"),
        (128, lambda values, scales: (values, scales.half()), "scales must be torch.float32"),
        (128, lambda values, scales: (values, scales[:1]), r"scales must be \[2, 1\]"),
        (192, lambda *pair: pair, "H cannot be 192"),
    ],
)
def test_bad_tokens_are_named(width, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ep.Buffer(2, width, 1, 2, 1, device="cpu").dispatch(change(*quantise(torch.ones(2, 128))))
