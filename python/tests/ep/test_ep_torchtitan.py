import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ep_cases import Case
from ep_ranks import PEER_BESIDE_NCCL, SHARED, on, run_ranks

from tercet.ep._reference import dense_experts, relative_error

PEER = Path(__file__).parents[3] / "build" / "peers" / "torchtitan"
CASE = Case("skewed", (64, 64), experts=8, top_k=2, width=32)
INNER = 48


def build(dispatcher, rank, whole):
    from torchtitan.config.transform.token_dispatcher import TokenDispatcherTransform
    from torchtitan.models.common.linear import GroupedLinear
    from torchtitan.models.common.moe import RoutedExperts
    from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher

    config = RoutedExperts.Config(
        w13=GroupedLinear.Config(group_size=CASE.experts, in_features=CASE.width, out_features=INNER, num_linears=2),
        w2=GroupedLinear.Config(group_size=CASE.experts, in_features=INNER, out_features=CASE.width),
        token_dispatcher=AllToAllTokenDispatcher.Config(num_experts=CASE.experts, top_k=CASE.top_k),
    )
    if dispatcher is not None:
        config = TokenDispatcherTransform(dispatcher=dispatcher, num_max_tokens_per_rank=64).transform(config)
    layer = copy.deepcopy(config.build())  # as pipeline stages are made
    layer.w13.weight = torch.nn.Parameter(whole[0].unflatten(1, (2, INNER)).chunk(2)[rank].clone())
    layer.w2.weight = torch.nn.Parameter(whole[1].chunk(2)[rank].clone())
    for name, module in layer.named_modules():  # as selective checkpointing sets them
        module._remat_module_fqn, module._remat_save_patterns = name, ("w2.*",)
    return layer


def all_to_all_of_uneven_lists(outputs, inputs, group):
    """Gloo takes uneven parts only as one tensor."""
    sizes, received = [len(part) for part in outputs], torch.cat(outputs)
    dist.all_to_all_single(received, torch.cat(inputs), sizes, [len(part) for part in inputs], group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part)


def compare(rank, backend):
    device = backend.device
    if backend.process_group == "gloo":
        dist.all_to_all = all_to_all_of_uneven_lists
    sys.path.insert(0, str(PEER))
    import torch_remat
    from torch.distributed.device_mesh import init_device_mesh
    from torchtitan.distributed.spmd_types import set_spmd_meshes

    from tercet.ep.torchtitan import TokenDispatcher

    dense, sparse = (init_device_mesh(device, (2,), mesh_dim_names=(name,)) for name in ("dp", "ep"))
    set_spmd_meshes(dense_mesh=dense, sparse_mesh=sparse, dense_sp_enabled=False)
    torch.autograd.set_multithreading_enabled(False)  # as its trainer does: the meshes belong to this thread
    torch.manual_seed(0)
    shapes = ((2 * INNER, CASE.width), (CASE.width, INNER))
    whole = [(torch.randn(CASE.experts, *shape) / 6).to(device, torch.bfloat16) for shape in shapes]
    theirs, ours = (build(dispatcher, rank, whole) for dispatcher in (None, TokenDispatcher))

    for experts in (CASE.experts, 2):  # the second leaves rank 1 nothing but copies
        drawn = ([part.to(device) for part in CASE.inputs(peer)] for peer in range(2))
        everyone = [(x, ids.long() % experts, weights) for x, ids, weights in drawn]
        x, ids, weights = everyone[rank]
        all_inputs = [torch.cat(parts) for parts in zip(*everyone, strict=True)]
        expected = [result.chunk(2)[rank] for result in dense_experts(*all_inputs, *whole, all_inputs[0])]

        def results(layer, call, x=x, ids=ids, weights=weights):
            leaves = (x.requires_grad_(), weights.requires_grad_(), layer.w13.weight, layer.w2.weight)
            output = call(x, weights, ids, ids.flatten().bincount(minlength=CASE.experts))
            return [t.detach().flatten() for t in (output, *torch.autograd.grad(output, leaves, x.detach()))]

        balanced = results(ours, ours)
        assert all(map(torch.equal, balanced, results(ours, torch_remat.checkpoint()(ours))))
        for got, usual, exact in zip(balanced, results(theirs, theirs), expected, strict=True):
            assert relative_error(got, usual.double()) < 1e-2
            assert relative_error(got, exact.flatten()) <= 1.25 * relative_error(usual, exact.flatten())

    rows_computed = []
    ours.w2.register_forward_hook(lambda _, inputs, __: rows_computed.append(int(inputs[0].any(1).sum())))  # no padding
    with pytest.warns(UserWarning, match="without the hooks"):
        ours(x, weights, ids, None)
    with pytest.raises(ValueError, match="num_max_tokens_per_rank is 64"):
        ours(x.repeat(2, 1), weights.repeat(2, 1), ids.repeat(2, 1), None)
    quantised = build(TokenDispatcher, rank, whole)
    quantised.w2.__class__ = type("Quantised", (type(quantised.w2),), {"_grouped_mm": None})
    with pytest.raises(TypeError, match="w2 is a Quantised"):
        quantised(x, weights, ids, None)
    return rows_computed[-1]


@pytest.mark.skipif(not PEER.is_dir(), reason="torchtitan is not in build/peers; ./test puts it there")
@pytest.mark.skipif(torch.__version__ < "2.12", reason="torchtitan 0.4 needs a newer PyTorch")
@on(SHARED, PEER_BESIDE_NCCL)
def test_it_matches_torchtitan_s_all_to_all_dispatcher_and_balances(backend):
    assert run_ranks(2, backend, compare) == [128, 0]  # of 256, which torchtitan's leaves all on rank 0
