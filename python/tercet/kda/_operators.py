"""The kernels as PyTorch operators, for autograd and torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tercet.kda import _launch, _thirds
from tercet.kda._arguments import Inputs, Options, Slots
from tercet.kda._eager import is_plain

_INPUTS = len(Inputs._fields)
_BATCH_INVARIANT = Options._fields.index("batch_invariant")
# Exported programs store these arguments, so a new one goes last and has a default.
_CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor? initial_state, "
    "Tensor? cu_seqlens, float? scale, int gate, float lower_bound, int beta_form, bool normalize_qk, "
    "bool state_v_first, bool recurrent, bool output_final_state, int state_interval, SymInt? intermediate_states, "
    "bool batch_invariant=False"
)


def forward(inputs: Inputs, options: Options) -> _launch.ForwardResults:
    if is_plain(inputs):
        return recorded(inputs, options, _launch.forward(inputs, options))
    o, final_state, intermediate_states = torch.ops.tercet.kda_forward.default(*join(inputs, options))
    return (
        o,
        final_state if options.output_final_state else None,
        None if options.intermediate_states is None else intermediate_states,
    )


def serve(inputs: Inputs, options: Options, slots: Slots, out: Tensor) -> None:
    with torch.no_grad():
        if is_plain(inputs):
            _launch.serve(inputs, options, slots, out)
        else:
            torch.ops.tercet.kda_serve.default(out, *slots, *join(inputs, options))


def recorded(inputs: Inputs, options: Options, results: _launch.ForwardResults) -> _launch.ForwardResults:
    """Tells autograd of a plain call."""
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs):
        results = KdaForward.apply(*inputs, options, results)
    return results


def join(inputs: Inputs, options: Options) -> tuple[Any, ...]:
    """A call in the order of the operators' schema."""
    return *inputs, *options[:_BATCH_INVARIANT], *options[_BATCH_INVARIANT + 1 :], options.batch_invariant


def _split(call: Sequence[Any]) -> tuple[Inputs, Options]:
    options = list(call[_INPUTS:])
    is_given = len(options) == len(Options._fields)  # the dispatcher drops a last argument that has its default
    options.insert(_BATCH_INVARIANT, options.pop() if is_given else False)
    return Inputs(*call[:_INPUTS]), Options(*options)


def _all_present(results: Sequence[Tensor | None], like: Tensor) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for it."""
    return tuple(like.new_empty(0) if x is None else x for x in results)


def _run_forward(*call: Any) -> tuple[Tensor, ...]:
    return _all_present(_launch.forward(*_split(call)), call[0])


def _fake_forward(*call: Any) -> tuple[Tensor, ...]:
    return _all_present(_launch.new_outputs(*_split(call)), call[0])


def _run_serve(out: Tensor, *arguments: Any) -> None:
    count = len(Slots._fields)
    _launch.serve(*_split(arguments[count:]), Slots(*arguments[:count]), out)


def _run_backward(grad_o: Tensor, grad_state: Tensor | None, *call: Any) -> tuple[Tensor, ...]:
    return _all_present(_launch.backward(*_split(call), grad_o, grad_state), grad_o)


def _fake_backward(grad_o: Tensor, _grad_state: Tensor | None, *call: Any) -> tuple[Tensor, ...]:
    return _all_present(_launch.new_gradients(_split(call)[0]), grad_o)


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:_INPUTS])
    ctx.options, ctx.interleaves = _split(inputs)[1], False
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[2 if ctx.options.output_final_state else 1 :])


def _has_memory(gradient: Tensor | None) -> bool:
    """Autograd may pass a batch of gradients, or a zero without elements."""
    return gradient is None or (torch._C._has_storage(gradient) and not gradient._is_zerotensor())


@torch.autograd.function.once_differentiable
def _differentiate(ctx: Any, grad_o: Tensor | None, grad_state: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    inputs, options = Inputs(*ctx.saved_tensors), ctx.options
    given = torch.zeros_like(inputs.v) if grad_o is None else grad_o, grad_state if options.output_final_state else None
    if ctx.interleaves and is_plain((*inputs, *given)) and all(map(_has_memory, given)):
        # Not through the operator, whose results may not share memory.
        gradients = _launch.backward(inputs, options, *given, interleaved=True)
    else:
        gradients = torch.ops.tercet.kda_backward.default(*given, *join(inputs, options))
    wanted = [x if needed else None for x, needed in zip(gradients, ctx.needs_input_grad, strict=False)]
    return *wanted, *(None for _ in ctx.needs_input_grad[len(wanted) :])


class KdaForward(torch.autograd.Function):
    """The operator's own autograd wrapper takes 200 us a call, most of it to read the schema."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> Any:
        *inputs, ctx.options, results = call
        ctx.interleaves = _thirds.are_split(*inputs[:3])
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        return _differentiate(ctx, *given)


torch.library.define("tercet::kda_forward", f"({_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor)")
torch.library.impl("tercet::kda_forward", ("cpu", "cuda"), _run_forward)
torch.library.register_fake("tercet::kda_forward", _fake_forward)
torch.library.register_autograd("tercet::kda_forward", _differentiate, setup_context=_save_inputs)

torch.library.define(
    "tercet::kda_serve",
    f"(Tensor(a!) out, {', '.join(f'Tensor? slots_{name}' for name in Slots._fields)}, "
    f"{_CALL_SCHEMA.replace('Tensor? initial_state', 'Tensor(b!) initial_state')}) -> ()",
)
torch.library.impl("tercet::kda_serve", ("cpu", "cuda"), _run_serve)
torch.library.register_fake("tercet::kda_serve", lambda *_: None)

torch.library.define(
    "tercet::kda_backward",
    f"(Tensor grad_o, Tensor? grad_state, {_CALL_SCHEMA}) -> ({', '.join(['Tensor'] * (_INPUTS - 1))})",
)
torch.library.impl("tercet::kda_backward", ("cpu", "cuda"), _run_backward)
torch.library.register_fake("tercet::kda_backward", _fake_backward)
