import contextlib
import json

import pytest
import torch
from ep_ranks import GLOO, NODES, SHARED, run_ranks
from safetensors.torch import save_file

from tercet import cli, ep
from tercet.ep._trace import TraceWriter, read_trace
from tercet.ep._traffic import Cargo
from tercet.simulate import command, routing
from tercet.simulate.cluster import Cluster, read_cluster
from tercet.simulate.costs import Layer, cost_of
from tercet.simulate.strategies import Periodic, Routed, Setting

EXPERTS, LAYER = 16, Layer(32, 16, element_bytes=4)


def calls():
    for call in routing.synthesise(EXPERTS, (4, 40, 3), steps=5, skew=1.5, drift=0.3, seed=1):
        call.ids[1] = call.ids[1][:25]
        call.ids[2][::3, 1] = -1
        yield call


def count_real_bytes(rank, backend):
    """After each step, in training and then in inference."""
    layer, counted = ep.MoE(*LAYER[:2], EXPERTS, 3, 40, router=False, **backend.options), []
    for is_training in (True, False):
        with contextlib.nullcontext() if is_training else ep.keep_copies(layer, 1):
            for call in calls():
                ids = call.ids[rank]
                output = layer(torch.ones(len(ids), LAYER.hidden_size), ids, torch.ones(ids.shape))
                if is_training:
                    output.sum().backward()
                traffic = next(iter(layer._engines.values())).channel.transport.traffic
                links = (traffic.network, traffic.memory)
                counted.append([link[cargo] for link in links for cargo in (Cargo.rows, Cargo.experts)])
    return counted


@pytest.mark.parametrize(("backend", "cluster"), [(SHARED, (1, 4)), (NODES, (2, 2)), (GLOO, (4, 1))])
def test_its_bytes_are_those_that_the_transports_count(backend, cluster):
    modelled = [
        [cost.network_row_bytes, cost.network_expert_bytes, cost.node_row_bytes, cost.node_expert_bytes]
        for is_training in (True, False)
        for cost in command.simulate(calls(), Setting(Cluster(*cluster), EXPERTS, is_training, 1, 2, 0.0), LAYER)[
            "Tercet"
        ].values()
    ]
    counted = torch.tensor(run_ranks(4, backend, count_real_bytes)).sum(0)
    assert counted.tolist() == torch.tensor(modelled).cumsum(0).tolist()
    assert (counted[-1] > 0).tolist() == [cluster[0] > 1] * 2 + [cluster[1] > 1] * 2


def count_decoding_bytes(rank, backend):
    layer = ep.MoE(*LAYER[:2], EXPERTS, 3, 40, router=False, **backend.options)
    with torch.no_grad(), ep.LowLatency(layer, 40, slots=1, period=2):
        for ids in (call.ids[rank] for call in calls()):
            layer(torch.ones(len(ids), LAYER.hidden_size), ids, torch.ones(ids.shape))
    traffic = layer._latest_decoder.channel.transport.traffic
    experts = traffic.network[Cargo.experts] + traffic.memory[Cargo.experts]
    return [traffic.network[Cargo.rows], traffic.memory[Cargo.rows], experts]


def test_its_bytes_in_decoding_are_those_that_the_transports_count():
    setting = Setting(Cluster(2, 2), EXPERTS, False, 1, 2, 0.0)
    strategy = Routed(setting, least_rows=1)  # as on the CPU
    costs = (cost_of(strategy.decide(call.ids), setting, LAYER) for call in calls())
    modelled = torch.tensor([[x.network_row_bytes, x.node_row_bytes, x.migration_bytes] for x in costs]).sum(0)
    assert torch.tensor(run_ranks(4, NODES, count_decoding_bytes)).sum(0).tolist() == modelled.tolist()
    assert modelled.all()


@pytest.mark.parametrize("tokens", [512, 513])
def test_decoding_has_room_for_every_pair_and_is_left_out_past_its_limit(tokens):
    synthetic = routing.synthesise(EXPERTS, (4, tokens, 3), 2, 1.0, 0.0, 0)
    steps = command.simulate(synthetic, Setting(Cluster(2, 2), EXPERTS, False, 1, 2, 0.0), LAYER)
    memory = [cost.shared_memory_bytes for cost in steps.get("LowLatency", {}).values()]
    assert memory == ([4 * 512 * 3 * 32 * 4] * 2 if tokens == 512 else [])


@pytest.fixture
def simulate(tmp_path, capsys):
    def run(*flags, cluster="nodes = 2\nranks_per_node = 1\n"):
        (tmp_path / "cluster.toml").write_text(cluster)
        paths = ("--cluster", tmp_path / "cluster.toml", "--chart", tmp_path / "chart.svg")
        status = cli.main(["ep", "simulate", *map(str, (*paths, *flags))])
        out, err = capsys.readouterr()
        return out if status == 0 else f"failed: {err}"

    return run


def test_a_case_that_can_be_worked_by_hand(simulate, tmp_path):
    writer = TraceWriter(tmp_path / "trace", experts=2, top_k=1)
    writer.add(7, 0, [torch.zeros(1000, 1)] * 2)
    writer.close()
    rates = "nodes = 2\nranks_per_node = 1\ntflops = 0.006\nnetwork_gigabytes_per_s = 0.2\nlatency_us = 1000"
    flags = ("--trace", tmp_path / "trace", "--hidden-size", 100, "--inner-size", 10, "--json")
    report = json.loads(simulate(*flags, cluster=rates))
    (none,), (periodic,), (ours,) = report["strategies"].values()
    # A row is 200 bytes and 18,000 operations, and an expert is 6,000 bytes.
    assert (none["step"], none["compute_ms"], none["rows_ms"], none["network_row_bytes"]) == (7, 6, 8, 800_000)
    assert (ours["compute_ms"], ours["rows_ms"], ours["network_expert_bytes"]) == (3, 4, 18_000)
    assert (periodic["compute_ms"], periodic["rows_ms"], periodic["network_expert_bytes"]) == (3, 6, 24_000)
    assert ours["total_ms"] == pytest.approx(3 + 4 + 3 * 1.03)
    assert [cost["layer_memory_bytes"] for cost in (none, periodic, ours)] == [480_000, 246_000, 240_000]


def test_the_table_and_the_chart_say_that_it_is_a_model(simulate, tmp_path):
    assert simulate("--shape", "small", "--tokens", 50, "--steps", 2, "--inference").startswith("A model, not a meas")
    assert "A model, not a measurement" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize("seed", range(20))
def test_periodic_placements_hold_every_expert_within_their_slots(seed):
    torch.manual_seed(seed)
    ranks, experts, spare = (int(torch.randint(least, most, ())) for least, most in ((1, 9), (1, 30), (0, 5)))
    setting = Setting(Cluster(ranks, 1), experts, True, spare, 1, 0.0)
    holders = Periodic(setting)._pack((100 * torch.randn(experts).mul(2).exp()).long().tolist())
    assert all(0 < len(set(its)) == len(its) for its in holders)
    assert torch.tensor([rank for its in holders for rank in its]).bincount().max() <= setting.homed + spare


def test_synthetic_routing_draws_as_a_router_with_gumbel_noise_does():
    popularity = torch.tensor([0.6, 0.25, 0.1, 0.05])
    ids = routing._draw(popularity, 20_000, 2, torch.Generator().manual_seed(0))
    expected = torch.multinomial(popularity.expand(20_000, 4), 2, generator=torch.Generator().manual_seed(1))
    assert (ids[:, 0] != ids[:, 1]).all()
    assert (ids.flatten().bincount() - expected.flatten().bincount()).abs().max() < 300


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_cluster_reads_as_people_save_it(tmp_path, encoding):
    (tmp_path / "c").write_bytes("\r\nNodes = 3\r\n\r\nranks-per-node = 2 # each\r\nTFLOPS = 7\r\n".encode(encoding))
    assert read_cluster(tmp_path / "c") == Cluster(3, 2, 7)


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ("", "must give nodes and ranks_per_node"),
        ("nodes = 2\nranks = 1", "'ranks' is not one of nodes,"),
        ("nodes = 1.5", "nodes must be a whole number above 0"),
        ("tflops = nan", "tflops must be a number above 0"),
        ("nodes = 1\nNODES = 2", "twice"),
        ("nodes = 33\nranks_per_node = 8", "264 ranks"),
        ("version = 2", "version 2"),
        ("nodes: 2", "line 1"),
    ],
)
def test_a_bad_cluster_is_named(simulate, cluster, message):
    assert message in simulate(cluster=cluster)


@pytest.mark.parametrize(
    ("tensors", "about", "message"),
    [
        ({"1/0/0": [[4]]}, {}, "1/0/0 names expert 4"),
        ({"1/0": [[0]]}, {}, "STEP/LAYER/RANK"),
        ({"1/0/4096": [[0]]}, {}, "at most 4096 ranks"),
        ({"1/0/0": [[0.5]]}, {}, "must be integers"),
        ({"1/0/0": [[0]], "1/0/1": [[0, 1]]}, {}, "disagree on top_k"),
        ({"1/0/0": [[0] * 33]}, {}, "from 1 to 32"),
        ({"1/0/0": [[0]]}, {"version": "2"}, "version 2"),
        ({"1/0/0": [[0]]}, {"format": "pt"}, "not a routing trace"),
        ({}, {}, "holds no routing"),
    ],
)
def test_a_bad_trace_is_named(simulate, tmp_path, tensors, about, message):
    about = {"format": "tercet-routing", "version": "1", "experts": "4"} | about
    save_file({name: torch.tensor(ids) for name, ids in tensors.items()}, tmp_path / "trace", about)
    assert message in simulate("--trace", tmp_path / "trace")


def test_a_rank_that_a_call_leaves_out_has_no_tokens(tmp_path):
    tensors = {name: torch.zeros(5, 1).int() for name in ("1/0/0", "1/0/2", "2/0/1")}
    save_file(tensors, tmp_path / "trace", {"format": "tercet-routing", "version": "1", "experts": "4"})
    assert [list(map(len, call.ids)) for call in read_trace(tmp_path / "trace").calls] == [[5, 0, 5], [0, 5, 0]]
