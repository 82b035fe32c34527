"""Context parallelism: ranks hold consecutive parts of a packed batch, and exchange what each does to a state.

A part takes the state of a sequence that enters it to `matrix @ state + offset`. One all-gather of these gives every
rank its first state. In the backward pass, one more gives each the gradient of its last.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from tercet.kda import _launch
from tercet.kda._arguments import Inputs, Options, state_shape
from tercet.kda._errors import UnsupportedError


@dataclasses.dataclass(frozen=True)
class _Context:
    """The fields of FLA's context that `chunk_kda` reads."""

    group: Any
    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    layout: str
    pre_num_ranks: int
    post_num_ranks: int
    front_num_seqs: int
    pre_num_ranks_by_part: tuple[int, ...]
    post_num_ranks_by_part: tuple[int, ...]


class _Part(NamedTuple):
    position: int  # among all ranks' parts, in the order of the tokens
    first: int  # among this rank's sequences
    last: int
    before: int  # how many earlier parts its first sequence lies in
    after: int  # and how many later ones its last


def build_cp_context(
    cu_seqlens: Tensor, group: Any, *, cu_seqlens_cpu: Tensor | None = None, layout: str = "contiguous"
) -> Any:
    """This rank's `cp_context`, from the boundaries of the whole batch. FLA's function of this name will do too.

    Rank r of W holds the r-th of W equal parts of the tokens. With "zigzag" it holds parts r and 2W - 1 - r of 2W.
    """
    positions = _positions(layout, dist.get_rank(group), dist.get_world_size(group))
    count = len(positions) * dist.get_world_size(group)
    boundaries = (cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu).tolist()
    if cu_seqlens.ndim != 1 or boundaries[:1] != [0] or any(a > b for a, b in itertools.pairwise(boundaries)):
        raise ValueError("cu_seqlens must have one dimension, start at 0 and never decrease")
    if boundaries[-1] == 0 or boundaries[-1] % count:
        raise ValueError(f"cu_seqlens ends at {boundaries[-1]} tokens, which do not make {count} equal parts")
    length = boundaries[-1] // count

    local, counts, before, after = [0], [], [], []
    for position in positions:
        start, end = position * length, (position + 1) * length
        ends = sorted({boundary for boundary in boundaries if start < boundary < end} | {end})
        shift = local[-1] - start
        local += [boundary + shift for boundary in ends]
        counts.append(len(ends))
        before.append(position - max(boundary for boundary in boundaries if boundary <= start) // length)
        after.append((min(boundary for boundary in boundaries if boundary >= end) - 1) // length - position)
    on_host = torch.tensor(local, dtype=torch.int32, device="cpu")
    on_device = on_host.to(cu_seqlens.device, non_blocking=True)
    return _Context(group, on_device, on_host, layout, before[0], after[0], counts[0], tuple(before), tuple(after))


def check(context: Any, initial_state: Tensor | None, returns_states: bool) -> None:
    if not isinstance(getattr(context, "cu_seqlens", None), Tensor) or not hasattr(context, "pre_num_ranks"):
        raise UnsupportedError("cp-context", "cp_context must come from build_cp_context, Tercet's or FLA's")
    if getattr(context, "pre_num_ranks_dev", None) is not None:
        raise UnsupportedError("cp-context", "cp_context has rank counts on the device, which are not supported")
    if initial_state is not None or returns_states:
        raise ValueError("with cp_context there is no initial_state, and no states are returned")


def forward(inputs: Inputs, options: Options, context: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return cast(Tensor, torch.compiler.disable(forward)(inputs, options, context))
    boundaries = (context.cu_seqlens if context.cu_seqlens_cpu is None else context.cu_seqlens_cpu).tolist()
    exchange = _Exchange(context.group, boundaries, _parts_of(context, len(boundaries) - 1))
    tensors = [None if x is None else x.resolve_neg() for x in inputs]
    return cast(Tensor, _ContextParallelKda.apply(exchange, options._replace(state_v_first=False), *tensors))


def _positions(layout: str, rank: int, ranks: int) -> tuple[int, ...]:
    if layout not in ("contiguous", "zigzag"):
        raise ValueError(f'layout must be "contiguous" or "zigzag", not {layout!r}')
    return (rank,) if layout == "contiguous" else (rank, 2 * ranks - 1 - rank)


def _parts_of(context: Any, sequences: int) -> list[_Part]:
    layout = getattr(context, "layout", "contiguous")  # FLA 0.5 has no other
    positions = _positions(layout, dist.get_rank(context.group), dist.get_world_size(context.group))
    if layout == "contiguous":
        return [_Part(positions[0], 0, sequences - 1, context.pre_num_ranks, context.post_num_ranks)]
    front = context.front_num_seqs
    fields = (0, front), (front - 1, sequences - 1), context.pre_num_ranks_by_part, context.post_num_ranks_by_part
    return [_Part(*part) for part in zip(positions, *fields, strict=True)]


class _Exchange(NamedTuple):
    group: Any
    boundaries: list[int]
    parts: list[_Part]

    def tokens_of(self, sequence: int) -> slice:
        return slice(self.boundaries[sequence], self.boundaries[sequence + 1])

    def alone(self, inputs: Inputs, sequence: int) -> Inputs:
        q, k, v, g, beta = (x[:, self.tokens_of(sequence)] for x in inputs[:5])
        return Inputs(q, k, v, g, beta, inputs.A_log, inputs.dt_bias, None, None)

    def gather(self, own: Tensor) -> list[Tensor]:
        """From a row for each of this rank's parts to one for each position."""
        of_ranks = [torch.empty_like(own) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(of_ranks, own, self.group)
        backs = [rows[1] for rows in reversed(of_ranks)] if len(self.parts) > 1 else []
        return [rows[0] for rows in of_ranks] + backs


def _compose(offsets: Sequence[Tensor], matrices: Sequence[Tensor]) -> Tensor:
    """In float64, which neither autocast nor TF32 rounds."""
    state = offsets[0].double()
    for offset, matrix in zip(offsets[1:], matrices, strict=True):
        state = torch.baddbmm(offset.double(), matrix.double(), state)
    return state


class _ContextParallelKda(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, options: Options, *tensors: Any) -> Tensor:
        inputs = Inputs(*tensors)
        _, heads, key_size, value_size = shape = state_shape(inputs, False)
        own = inputs.q.new_zeros(len(exchange.parts), heads, key_size, key_size + value_size, dtype=torch.float32)
        for summary, part in zip(own, exchange.parts, strict=True):
            if part.after:
                torch.cat(
                    [x[0] for x in _launch.transition(exchange.alone(inputs, part.last), options)], 2, out=summary
                )
        summaries = exchange.gather(own)
        matrices, offsets = [x[..., :key_size] for x in summaries], [x[..., key_size:] for x in summaries]

        first_states = own.new_zeros(shape)
        for position, first, _, before, _ in exchange.parts:
            if before:
                start = position - before
                first_states[first] = _compose(offsets[start:position], matrices[start + 1 : position])
        inputs = inputs._replace(initial_state=first_states)
        ctx.save_for_backward(*inputs)
        ctx.exchange, ctx.options = exchange, options
        ctx.later_matrices = [matrices[part.position + 1 : part.position + part.after] for part in exchange.parts]
        return _launch.forward(inputs, options)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_o: Tensor) -> tuple[Tensor | None, ...]:
        inputs, exchange, options = Inputs(*ctx.saved_tensors), ctx.exchange, ctx.options
        grad_o, shape = grad_o.resolve_neg(), state_shape(inputs, False)
        own = grad_o.new_zeros(len(exchange.parts), *shape[1:], dtype=torch.float32)
        for gradient, part in zip(own, exchange.parts, strict=True):
            if part.before:
                tokens = exchange.tokens_of(part.first)
                gradient.copy_(
                    _launch.state_gradient(exchange.alone(inputs, part.first), options, grad_o[:, tokens])[0]
                )
        offsets = exchange.gather(own)

        last_gradients = own.new_zeros(shape)
        for (position, _, last, _, after), matrices in zip(exchange.parts, ctx.later_matrices, strict=True):
            if after:
                later = offsets[position + 1 : position + after + 1]
                last_gradients[last] = _compose(later[::-1], [matrix.mT for matrix in reversed(matrices)])
        gradients = _launch.backward(inputs, options, grad_o, last_gradients)
        wanted = (x if needed else None for x, needed in zip(gradients, ctx.needs_input_grad[2:], strict=False))
        return None, None, *wanted, None
