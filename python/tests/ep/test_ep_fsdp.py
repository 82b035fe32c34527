"""Four ranks as two groups that each share out the experts, under FSDP2, as large trainers lay them out."""

import warnings

import pytest
import torch
import torch.distributed as dist
from ep_ranks import PEER_BESIDE_NCCL, SHARED, on, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from tercet import ep

WIDTH, TOKENS, RANKS = 16, 24, 4


class Block(nn.Module):
    def __init__(self, **placement):
        super().__init__()
        self.mix, self.router = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 8)
        nn.init.normal_(self.router.bias)  # so that some experts are hot
        self.experts = ep.MoE(WIDTH, 24, 8, 2, RANKS * TOKENS, router=False, **placement)

    def forward(self, x):
        return checkpoint(self._forward, x, use_reentrant=False)

    def _forward(self, x):
        weights, ids = self.router(x).softmax(-1).topk(2)
        return self.experts(self.mix(x), ids, weights).add_(x)  # in place, which FSDP forbids on a view


def make_model(**placement):
    torch.manual_seed(0)
    return nn.Sequential(Block(**placement), Block(**placement))


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for step in batches:
        in_flight = [model(x).square().mean() for x in step]
        for loss in in_flight:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(torch.stack(in_flight).detach())
    return torch.stack(losses)


def compare(rank, backend):
    device = backend.device
    warnings.filterwarnings("ignore", ".*one expert at a time")  # float32, for a close comparison
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replica", "experts"))
    model, whole = make_model(group=mesh["experts"].get_group()), make_model(num_ep_ranks=1).to(device)
    for block in model:
        # The experts' gradients are sums over their group already, so the mean is over all ranks.
        fully_shard(block.experts, mesh=mesh["replica"]).set_gradient_divide_factor(RANKS)
        block.experts.set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum
        fully_shard(block, mesh=init_device_mesh(device, (RANKS,)))
    fully_shard(model, mesh=init_device_mesh(device, (RANKS,)))

    batches = torch.randn(3, 2, RANKS, TOKENS, WIDTH).to(device)  # steps, micro-batches
    losses = train(model, batches[:, :, rank])
    dist.all_reduce(losses)
    torch.testing.assert_close(losses / RANKS, train(whole, batches))
    own = model[0].experts.own_experts
    for (name, sharded), expected in zip(model.named_parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(
            sharded.full_tensor(), expected[own.start : own.stop] if "experts" in name else expected
        )
    (engine,) = model[0].experts._engines.values()
    return engine.channel.maps_memory and bool(engine.pools[0].any())  # so experts were copied


@on(SHARED, PEER_BESIDE_NCCL)
def test_a_subgroup_trains_under_fsdp2_with_checkpointing_and_two_micro_batches_in_flight(backend):
    assert all(run_ranks(RANKS, backend, compare))


def test_a_weight_whose_memory_was_freed_is_refused():
    layer, x = ep.MoE(WIDTH, 24, 8, 2), torch.ones(2, WIDTH)
    output = layer(x)
    assert output._base is None
    layer.down.untyped_storage().resize_(0)
    for call in (output.sum().backward, lambda: layer(x)):
        with pytest.raises(ValueError, match="down's memory has been freed"):
            call()
