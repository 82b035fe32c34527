import datetime
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from model_cases import k3_model, relative_error

from tercet.model import LanguageModel


def biases(model):
    return torch.stack([block.experts.bias for block in model.blocks[1:]])


def test_the_new_bias_is_the_quantile_of_the_cutoff_less_the_score():
    model, x = k3_model(), torch.randn(4000, 32)
    layer = model.blocks[1].experts
    scores = layer.router(x).sigmoid().detach()
    cutoff = (scores + layer.bias).topk(3).values[:, 2:]
    exact = (cutoff - scores).quantile(2 / 8, dim=0)
    for micro_batch in x.split(1500):
        layer.route(micro_batch)
    load = model.balance_experts()
    torch.testing.assert_close(layer.bias, exact - exact.mean(), rtol=0, atol=2.5e-3)  # a bin's width
    assert torch.equal(load.without_bias[0], scores.topk(2).indices.flatten().bincount())


def test_a_few_steps_even_out_a_lopsided_router():
    model = k3_model()
    for _ in range(8):
        model.blocks[1].experts.route(torch.randn(4000, 32) + 1)  # a common direction favours some experts
        load = model.balance_experts()
    assert load.without_bias[0].max() > 2000
    assert (load.routed[0] - 1000).abs().max() < 150


def test_only_real_tokens_in_training_are_counted():
    model, tokens = k3_model(), torch.randint(32, (2, 10))
    before = biases(model)
    with torch.no_grad():
        model(tokens)
    model.eval()(tokens)
    assert not model.balance_experts().routed.any()
    model.train()(tokens, lengths=[10, 3])
    assert model.balance_experts(update=False).routed.sum(1).tolist() == [13 * 2] * 3
    assert torch.equal(biases(model), before)


@pytest.mark.parametrize(("changes", "shape"), [({"experts": 0}, (0, 0)), ({"quantile_balancing": False}, (3, 8))])
def test_a_model_without_balancing_still_reports_its_load(changes, shape):
    model = k3_model(**changes)
    model(torch.randint(32, (2, 10)))
    load = model.balance_experts()
    assert load.routed.shape == shape
    assert torch.equal(load.routed, load.without_bias)


def run_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=5), world_size=2, rank=rank)
    try:
        compare_with_the_whole_model(rank)
    finally:
        dist.destroy_process_group()


def compare_with_the_whole_model(rank):
    whole, tokens = k3_model(), torch.randint(32, (2, 30))
    model = LanguageModel(whole.config, expert_group=dist.group.WORLD, max_tokens=30)
    model.load_state_dict(whole.state_dict())
    model.recompute = True
    for lengths in ([30, 11], [30, 0]):
        expected = whole(tokens, lengths=lengths)
        logits = model(tokens[rank : rank + 1], lengths=lengths[rank : rank + 1])
        torch.testing.assert_close(logits[0], expected[rank], rtol=0, atol=1e-4)
        for result in (expected, logits):
            result.square().sum().backward()
    own, every = (m.blocks[2].experts for m in (model, whole))
    assert relative_error(own.down.grad, every.down.grad[own.own_experts]) < 1e-4
    torch.testing.assert_close(model.balance_experts(dist.group.WORLD), whole.balance_experts())
    torch.testing.assert_close(biases(model), biases(whole), rtol=0, atol=1e-6)


def test_two_ranks_that_share_the_experts_compute_and_balance_as_one(tmp_path):
    other = multiprocessing.get_context("spawn").Process(target=run_rank, args=(1, tmp_path / "store"), daemon=True)
    other.start()
    run_rank(0, tmp_path / "store")
    other.join()
    assert other.exitcode == 0
