"""ray_node.py FOLDER ADDRESS [HEAD]: one node of a real Ray cluster, until standard input ends."""

import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

PORT = 6379

folder, address, *head = sys.argv[1:]
# `ray start` always starts the dashboard's process, which asks the clouds' metadata services where it runs, even with
# usage statistics off. Nothing here needs it.
Node.start_api_server = lambda *_arguments, **_options: None
place = {"gcs_address": f"{head[0]}:{PORT}"} if head else {"gcs_server_port": PORT, "no_monitor": True}
sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20}
parameters = RayParams(node_ip_address=address, temp_dir=folder, include_dashboard=False, **place, **sizes)
node = Node(parameters, head=not head)
print("ready", flush=True)
sys.stdin.read()
node.kill_all_processes(check_alive=False, allow_graceful=True)
