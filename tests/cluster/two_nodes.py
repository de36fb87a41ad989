"""Runs a Ray cluster of two nodes on loopback, prints its address, and ends when its input closes."""

import os
import sys

from manymodal.cluster.local_ray import keep_ray_local, quiet_home

keep_ray_local()
with quiet_home():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    print(cluster.address, flush=True)
    sys.stdin.read()
    cluster.shutdown()
