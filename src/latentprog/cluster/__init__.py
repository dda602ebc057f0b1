"""Spreading work over threads, a Ray cluster, or the shards of a job array."""

from latentprog.cluster.settings import RayCluster
from latentprog.cluster.shards import Shard

__all__ = ["RayCluster", "Shard"]
