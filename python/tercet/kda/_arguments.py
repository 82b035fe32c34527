"""A call as the kernels take it. The fields are in the order in which python/bindings/kda.cpp reads them."""

from typing import NamedTuple

from torch import Tensor

# The values of Gate and Beta in tercet/kda/arguments.h.
GATE_PRECOMPUTED, GATE_SOFTPLUS, GATE_BOUNDED = range(3)
BETA_PRECOMPUTED, BETA_SIGMOID, BETA_DOUBLE_SIGMOID = range(3)


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    scale: float | None
    gate: int
    lower_bound: float
    beta_form: int
    normalize_qk: bool
    batch_invariant: bool
    state_v_first: bool
    recurrent: bool
    output_final_state: bool
    state_interval: int = 64
    intermediate_states: int | None = None  # how many to return


class Slots(NamedTuple):
    """Indices into a pool of states: Slots in tercet/kda/arguments.h."""

    own: Tensor | None
    accepted_tokens: Tensor | None = None
    initial: Tensor | None = None
    save_positions: Tensor | None = None
    save_slots: Tensor | None = None


def state_shape(inputs: Inputs, state_v_first: bool) -> tuple[int, int, int, int]:
    batch, _, value_heads, value_size = inputs.v.shape
    key_size = inputs.q.shape[3]
    sequences = batch if inputs.cu_seqlens is None else inputs.cu_seqlens.shape[0] - 1
    if state_v_first:
        return sequences, value_heads, value_size, key_size
    return sequences, value_heads, key_size, value_size
