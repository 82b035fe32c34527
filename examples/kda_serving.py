"""vLLM's and SGLang's calling pattern for a KDA layer, on Tercet's kernels.

Both servers carry their own copies of FLA, which the drop-in does not reach. Replace the bodies of their prefill and
decode calls with `extend` and `decode` below. The argument names are vLLM's; SGLang calls the pool `ssm_states` and the
slots `cache_indices`. Pass `state_v_first` as your version lays out its pool.

    python examples/kda_serving.py
"""

import torch

from tercet.kda import chunk_kda, fused_recurrent_kda_fwd, prefill_kda

HEADS, HEAD_SIZE = 4, 128
PAD_SLOT = -1
# These servers compute the gate and beta themselves. Passing the raw ones with use_gate_in_kernel saves them a kernel.
OPTIONS = {"use_qk_l2norm_in_kernel": True, "state_v_first": True}


def extend(tokens, pool, query_start_loc, state_indices, has_initial_state, **saves):
    """No gather before and no scatter after: the kernel reads and writes the pool."""
    starts = torch.where(has_initial_state, state_indices, -1)
    return prefill_kda(
        *tokens, pool, state_indices, cu_seqlens=query_start_loc, initial_slots=starts, **saves, **OPTIONS
    )


def decode(tokens, pool, query_start_loc, state_indices, num_accepted_tokens=None):
    return fused_recurrent_kda_fwd(
        *tokens,
        initial_state=pool,
        cu_seqlens=query_start_loc,
        ssm_state_indices=state_indices,
        num_accepted_tokens=num_accepted_tokens,
        **OPTIONS,
    )[0]


def make_tokens(count, device):
    q, k, v, g = torch.randn(4, 1, count, HEADS, HEAD_SIZE, device=device, dtype=torch.bfloat16)
    return q, k, v, -g.float().sigmoid() / 50, torch.rand(1, count, HEADS, device=device)


def join(*runs):
    return [torch.cat(parts, 1) for parts in zip(*runs, strict=True)]


def first(count, tokens):
    return [x[:, :count] for x in tokens]


def report(step, o, *history):
    """Compares a request's latest outputs with one pass over all its tokens."""
    want = chunk_kda(*join(*history), **OPTIONS)[0][:, -o.shape[1] :].float()
    print(f"{step}: relative difference {(o - want).norm() / want.norm():.1e}")


def main(device):
    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    torch.manual_seed(0)
    pool = torch.randn(8, HEADS, HEAD_SIZE, HEAD_SIZE, device=device)  # stale states
    system, question, other_question, drafts, token = (make_tokens(n, device) for n in (100, 37, 20, 3, 1))

    # A new request takes slot 0. The state after its system prompt goes to slot 7, for the prefix cache.
    cache = {"save_positions": ints([[100]]), "save_slots": ints([[7]])}
    extend(join(system, question), pool, ints([0, 137]), ints([0]), ints([0]).bool(), **cache)

    # A second request with that system prompt starts from the cached state, and leaves its own in slot 4.
    o = prefill_kda(*other_question, pool, ints([4]), initial_slots=ints([7]), **OPTIONS)
    report("prefix cache", o, system, other_question)

    # A batch is padded to the size of a captured CUDA graph.
    o = decode(join(token, token), pool, ints([0, 1, 2]), ints([4, PAD_SLOT]))
    report("decoding", o[:, :1], system, other_question, token)

    # Three drafts of the first request go to a slot each. Two are accepted, so the next step starts from the second.
    draft_slots = ints([[0, 1, 2]])
    decode(drafts, pool, ints([0, 3]), draft_slots, num_accepted_tokens=ints([1]))
    o = decode(token, pool, ints([0, 1]), draft_slots, num_accepted_tokens=ints([2]))
    report("speculative decoding", o, system, question, first(2, drafts), token)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
