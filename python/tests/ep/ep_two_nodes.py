"""Two torchrun nodes of two ranks each, in network namespaces that one cable joins and that have no other route.

`unshare --map-root-user --net python ep_two_nodes.py FOLDER` leaves each rank's results in FOLDER."""

import os
import subprocess
import sys
from pathlib import Path

ADDRESSES = ("10.213.0.1", "10.213.0.2")
CABLE = "cable"


def bytes_sent_on_the_cable():
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if line.split(":")[0].strip() == CABLE)
    return int(line.split(":")[1].split()[8])


def train(rank, _backend=None, transport=None, meter=lambda: 0):
    import torch
    import torch.distributed as dist
    from ep_cases import Case

    from tercet import ep

    case = Case("wide", (512,) * 4, experts=16, top_k=6, width=512)
    torch.manual_seed(0)
    layer = ep.MoE(case.width, 32, case.experts, case.top_k, 512, router=False, transport=transport)
    x, ids, weights = case.inputs(rank, torch.float32)
    leaves = (x.requires_grad_(), weights.requires_grad_(), layer.gate_up, layer.down)
    dist.barrier()
    before = meter()
    dist.barrier()
    output = layer(x, ids, weights)
    plan = output.grad_fn.next_functions[0][0].plan
    results = [output.detach(), *torch.autograd.grad(output, leaves, x.detach())]
    dist.barrier()
    (used,) = (engine.channel.transport for engine in layer._engines.values())
    ranks = torch.where(plan.dst < 0, ~plan.dst, plan.dst).view_as(ids) // plan.NvS
    return {
        "results": results,
        "transport": used.name,
        "counted": {cargo.name: count for cargo, count in used.traffic.network.items()},
        "metered": meter() - before,
        "leavers": int((ranks // 2 != rank // 2).any(1).sum()),
    }


def be_a_rank(folder):
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    runs = [train(dist.get_rank(), transport=name, meter=bytes_sent_on_the_cable) for name in ("auto", "distributed")]
    torch.save(runs, folder / f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


def launch(folder):
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this is not a fresh network namespace"
    holding = ["unshare", "--net", "sh", "-c", "echo && read _"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        subprocess.run(f"ip link add {CABLE} type veth peer name {CABLE} netns {holder.pid}".split(), check=True)
        nodes = []
        for node, prefix in enumerate(([], ["nsenter", f"--target={holder.pid}", "--net"])):
            setup = f"link set lo up\naddress add {ADDRESSES[node]}/30 dev {CABLE}\nlink set {CABLE} up\n"
            subprocess.run([*prefix, "ip", "-batch", "-"], input=setup, text=True, check=True)
            layout = f"--nnodes 2 --nproc-per-node 2 --node-rank {node} --master-addr {ADDRESSES[0]}".split()
            command = [*prefix, sys.executable, "-m", "torch.distributed.run", *layout, __file__, folder]
            nodes.append(subprocess.Popen(command, env=os.environ | {"GLOO_SOCKET_IFNAME": CABLE}))
        sys.exit(max(abs(node.wait()) for node in nodes))


if __name__ == "__main__":
    (be_a_rank if "RANK" in os.environ else launch)(Path(sys.argv[1]))
