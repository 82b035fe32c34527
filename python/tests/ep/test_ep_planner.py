import math

import numpy as np
import pytest
import torch

from tercet import ep


def draw_counts(seed, ranks=None, experts=None):
    generator = np.random.default_rng(seed)
    ranks = ranks or int(generator.integers(1, 20))
    experts = experts or int(generator.choice([1, 2, ranks, ranks + 1, 3 * ranks, 5 * ranks - 1, 200]))
    common = generator.normal(0, generator.choice([0.05, 0.5, 1.5, 6]), experts)
    counts = []
    for _ in range(ranks):
        popularity = np.exp(common + generator.normal(0, generator.choice([0, 2]), experts))
        counts.append(
            generator.multinomial(generator.choice([0, 1, 7, 500, 500, 65536]), popularity / popularity.sum())
        )
    return torch.tensor(np.array(counts))


def homes(counts):
    ranks, experts = counts.shape
    return torch.arange(experts) // math.ceil(experts / ranks)


def is_foreign(counts):
    return homes(counts) != torch.arange(len(counts))[:, None]


def moonep_load(counts):
    """MoonEP's published rule, for totals that divide evenly."""
    ranks, home = len(counts), homes(counts).tolist()
    left = counts.sum(0).tolist()
    surplus = [sum(n for n, h in zip(left, home, strict=True) if h == r) - sum(left) // ranks for r in range(ranks)]
    load, quotas = torch.zeros_like(counts), {}
    while max(surplus) > 0:
        giver, taker = surplus.index(max(surplus)), surplus.index(min(surplus))
        quotas[taker] = [-surplus[taker], giver]
        surplus[giver], surplus[taker] = surplus[giver] + surplus[taker], 0
    while any(quota for quota, _ in quotas.values()):
        taker = max(sorted(quotas), key=lambda r: quotas[r][0])
        expert = max((e for e, h in enumerate(home) if h == quotas[taker][1]), key=left.__getitem__)
        load[taker, expert] = taken = min(left[expert], quotas[taker][0])
        left[expert] -= taken
        quotas[taker][0] -= taken
    load[home, range(len(home))] = torch.tensor(left)
    return load


@pytest.mark.parametrize("tolerance", [0.0, 0.02, 0.5])
def test_conservation_balance_bounds_and_determinism(tolerance):
    for seed in range(300):
        counts = draw_counts(seed)
        ranks, experts = counts.shape
        result = ep.plan(counts, tolerance)
        load, shares, total = result.load, result.load.sum(1), int(counts.sum())
        assert (load >= 0).all(), seed
        assert torch.equal(load.sum(0), counts.sum(0)), seed
        assert shares.max() <= max(math.ceil(total / ranks), total * (1 + tolerance) / ranks), seed
        assert tolerance or shares.max() - shares.min() <= 1, seed
        copied = (load > 0) & is_foreign(counts)
        assert copied.sum(1).max() <= math.ceil(experts / ranks), seed
        assert result.copies == copied.sum() <= ep.plan(counts).copies, seed
        assert [[e for e in slots if e >= 0] for slots in result.experts_to_copy.tolist()] == [
            row.nonzero().flatten().tolist() for row in copied
        ], seed
        assert torch.equal(ep.plan(counts.clone(), tolerance).load, load), seed


def test_it_never_copies_more_than_moonep_and_on_the_whole_fewer():
    ours = theirs = 0
    for seed in range(200):
        counts = draw_counts(seed)
        counts[0, 0] += -int(counts.sum()) % len(counts)
        rule = int(((moonep_load(counts) > 0) & is_foreign(counts)).sum())
        assert ep.plan(counts).copies <= rule, seed
        ours, theirs = ours + ep.plan(counts).copies, theirs + rule
    assert ours < theirs


def test_the_rule_that_it_is_compared_with_gives_the_published_example():
    counts = torch.tensor([[5, 2, 4, 1, 0, 0, 2, 2]] + [[0] * 8] * 3)
    assert (moonep_load(counts) * is_foreign(counts)).nonzero().tolist() == [[0, 2], [2, 0]]


def test_it_copies_the_expert_that_keeps_tokens_at_home():
    # All four experts of rank 0 would do, and each other rank's own tokens want a different one.
    counts = torch.zeros(4, 16, dtype=torch.int32)
    counts[range(4), [1, 3, 0, 2]] = 100
    assert torch.equal(ep.plan(counts).load, counts.long())


def test_a_tolerance_saves_most_copies_when_the_routing_is_nearly_even():
    exact = tolerant = 0
    for seed in range(20):
        generator = np.random.default_rng(seed)
        popularity = np.exp(generator.normal(0, 0.06, 384))
        counts = generator.multinomial(65536, popularity / popularity.sum(), 8)
        exact, tolerant = exact + ep.plan(counts).copies, tolerant + ep.plan(counts, 0.02).copies
    assert 2 * tolerant <= exact


def test_an_even_load_copies_nothing():
    assert ep.plan([[3, 1, 2, 2], [1, 3, 2, 2]]).load.tolist() == [[4, 4, 0, 0], [0, 0, 4, 4]]


def test_an_endless_tolerance_leaves_every_expert_at_home():
    assert ep.plan([[9, 0], [9, 0]], math.inf).load.tolist() == [[18, 0], [0, 0]]


def test_the_largest_total_does_not_overflow():
    assert ep.plan([[2**31 - 2, 0], [1, 0]], 0.0).load.tolist() == [[2**30, 0], [2**30 - 1, 0]]
    assert ep.plan([[2**31 - 2, 0], [1, 0]], 300).copies == 0


def test_counts_may_be_any_kind_of_integers():
    counts = draw_counts(3, 4, 9).clamp_max(100)
    forms = (
        counts.int(),
        counts.to(torch.uint8),
        counts.tolist(),
        counts.T.contiguous().T,
        counts.flip(0).numpy()[::-1],
    )
    assert all(torch.equal(ep.plan(form).load, ep.plan(counts).load) for form in forms)


@pytest.mark.parametrize(
    ("counts", "tolerance", "message"),
    [
        ([1, 2], 0, r"\[ranks, experts\]"),
        ([[1, 2], [3]], 0, r"\[ranks, experts\]"),
        (torch.zeros(2, 0, dtype=torch.int32), 0, "not empty"),
        ([[1.5]], 0, "integers"),
        ([[1, 2], [3, -4]], 0, "rank 1 has a negative count for expert 1"),
        ([[2**31, 0]], 0, r"less than 2\*\*31"),
        ([[2**62, 2**62], [2**62, 2**62]], 0, r"less than 2\*\*31"),
        (torch.zeros(257, 1, dtype=torch.int32), 0, "ranks must be from 1 to 256"),
        (torch.zeros(1, 4097, dtype=torch.int32), 0, "experts must be from 1 to 4096"),
        ([[1]], -0.1, "tolerance"),
        ([[1]], math.nan, "tolerance"),
        ([[1]], "2%", "tolerance"),
    ],
)
def test_bad_input_is_named(counts, tolerance, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ep.plan(counts, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("tolerance", [0.0, 0.02])
def test_the_gpu_makes_the_same_plans(tolerance):
    large = [draw_counts(seed, *sizes) for seed in range(3) for sizes in ((8, 384), (64, 896), (256, 896), (200, 4096))]
    for index, counts in enumerate([*map(draw_counts, range(300)), *large]):
        expected, got = ep.plan(counts, tolerance), ep.plan(counts.cuda(), tolerance)
        assert got.load.is_cuda
        assert torch.equal(got.load.cpu(), expected.load), index
        assert torch.equal(got.experts_to_copy.cpu(), expected.experts_to_copy), index


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:tercet.ep gave all ranks the same load")
@pytest.mark.parametrize("tolerance", [0.0, 0.02])
def test_the_gpu_makes_the_same_plans_for_a_cluster(tolerance):
    large = [(8, 384), (64, 896), (256, 896), (200, 4096)]
    for seed, sizes in enumerate([*large, *large, *[()] * 200]):
        before = draw_counts(seed, *sizes)
        counts = (before * 2 * torch.rand(before.shape, generator=torch.Generator().manual_seed(seed))).long()
        options = {"ranks_per_node": (8, 3, 2, None)[seed % 4]}
        options["shares"] = [2 + rank % 3 for rank in range(len(counts))] if seed % 3 == 0 else None
        options["held"] = ep.plan(before, tolerance).experts_to_copy if seed % 8 >= 4 else None
        expected, got = (ep.plan(x, tolerance, **options) for x in (counts, counts.cuda()))
        assert torch.equal(got.load.cpu(), expected.load), seed


def crossings(placement, ranks_per_node):
    """How often an expert has to leave its node."""
    table = placement.experts_to_copy
    copies = {(rank // ranks_per_node, e) for rank, slots in enumerate(table.tolist()) for e in slots if e >= 0}
    return sum(expert // table.shape[1] // ranks_per_node != node for node, expert in copies)


def k3_counts(ranks, seed, sigma=1.0):
    popularity = np.exp(np.random.default_rng(0).normal(0, sigma, 896))
    return torch.tensor(np.random.default_rng(seed).multinomial(8192 * 16, popularity / popularity.sum(), ranks))


@pytest.mark.parametrize("ranks", [8, 16, 32, 64, 128, 256])
def test_896_experts_are_balanced_with_few_leaving_their_node(ranks):
    counts = k3_counts(ranks, 0)
    flat, aware = (ep.plan(counts, ranks_per_node=n) for n in (None, 8))
    assert torch.equal(aware.load.sum(0), counts.sum(0))
    assert aware.load.sum(1).tolist() == [8192 * 16] * ranks
    # 256 ranks leave four nodes with no expert of their own, and all that those compute must cross.
    assert crossings(aware, 8) <= crossings(flat, 8) / (1 if ranks == 256 else 2)


def test_the_next_step_mostly_uses_the_copies_of_the_last():
    held = ep.plan(k3_counts(64, 0), 0.02, ranks_per_node=8).experts_to_copy

    def new_copies(**options):
        table = ep.plan(k3_counts(64, 1), 0.02, ranks_per_node=8, **options).experts_to_copy
        return int(((table >= 0) & (table[..., None] != held[:, None]).all(2)).sum())

    assert new_copies(held=held) < new_copies() / 2


@pytest.mark.parametrize("shares", [[3, 1], (0.75, 0.25), np.array([6e9, 2e9])])
def test_totals_follow_the_shares(shares):
    assert ep.plan([[10, 90], [0, 300]], shares=shares).load.sum(1).tolist() == [300, 100]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": [1]}, "each of the 2 ranks"),
        ({"shares": 2}, "a number for each rank"),
        ({"shares": "12"}, "a number for each rank"),
        ({"shares": [1, 0]}, "above 0"),
        ({"shares": [1, math.nan]}, "above 0"),
        ({"ranks_per_node": 0}, "ranks_per_node must be from 1"),
        ({"held": [[0], [0]]}, r"rank 0 has \[0\]"),
        ({"held": [[2, 2], [0, 1]]}, "once each"),
        ({"held": [[4], [0]]}, r"rank 0 has \[4\]"),
        ({"held": [[2, 3, -1], [0, 1, -1]]}, r"\[2, at most 2\]"),
    ],
)
def test_a_bad_description_of_the_cluster_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ep.plan([[1, 2, 3, 4]] * 2, **options)
