"""This process's device, its place among the ranks, and host-side communication."""

from megarl.distributed.groups import HostGroup, Mesh, check_shared
from megarl.distributed.layout import Layout
from megarl.distributed.startup import local_device, node_address, open_mesh, world_size

__all__ = [
    "HostGroup",
    "Layout",
    "Mesh",
    "check_shared",
    "local_device",
    "node_address",
    "open_mesh",
    "world_size",
]
