"""A forward pass through linear experts with MoonEP's interface, written out by hand.

    torchrun --nproc-per-node 4 examples/expert_parallel.py

It takes GPUs if there are any, and the CPU otherwise. `tercet.ep.MoE` is a whole layer, with its backward pass.
"""

import os

import torch
import torch.distributed as dist

from tercet.ep import Buffer
from tercet.ep.buffer import create_nvl_dist_tensor, pad_dim0_for_alignment

TOKENS, WIDTH, TOP_K, EXPERTS_PER_RANK = 512, 256, 2, 4


def main() -> None:
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    experts = EXPERTS_PER_RANK * ranks
    buffer = Buffer(TOKENS, WIDTH, TOP_K, experts, ranks)

    torch.manual_seed(0)
    all_weights = (torch.randn(experts, WIDTH, WIDTH) / WIDTH**0.5).bfloat16()
    own_weights = all_weights.chunk(ranks)[rank]
    slots = pad_dim0_for_alignment(own_weights.shape, torch.bfloat16)
    pool = create_nvl_dist_tensor([slots, WIDTH, WIDTH], torch.bfloat16, rank, ranks)
    pool = pool.view(ranks, slots, WIDTH, WIDTH)[:, :EXPERTS_PER_RANK]

    # Nearly every token wants the first rank's experts.
    torch.manual_seed(1 + rank)
    x = torch.randn(TOKENS, WIDTH).bfloat16()
    route_weights, ids = (torch.randn(TOKENS, experts) - torch.arange(experts)).softmax(1).topk(TOP_K)

    rows, row_weights, ends, plan = buffer.dispatch(x, route_weights, ids.int(), zero_copy=True)
    buffer.prefetch_weight(plan, local_gate_weight=own_weights, gate_prefetch_buffer=pool)
    begin = 0
    for weight, end in zip([*own_weights, *pool[rank]], ends.tolist(), strict=True):
        rows[begin:end] = (rows[begin:end] @ weight) * row_weights[begin:end, None]
        begin = end
    output = buffer.combine(plan, rows, zero_copy=True)[0]
    buffer.check()

    every_output = torch.einsum("th,ehw->tew", x.float(), all_weights.float())
    expected = (every_output.take_along_dim(ids[..., None], 1) * route_weights[..., None]).sum(1)
    error = (output - expected).norm() / expected.norm()
    pairs = int(plan.load[rank].sum())
    print(f"rank {rank}, {buffer.transport} transport: {pairs} pairs, relative error {error:.0e}\n", end="", flush=True)
    buffer.destroy()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
