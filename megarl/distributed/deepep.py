"""Checks whether DeepEP supports a device, layout and model, by the limits of DeepEP 2.1's `Buffer`.

DeepEP enforces several of them with device assertions, which end the process, so no self-check can test them.
"""

from collections.abc import Sequence

from megarl.distributed.layout import Layout

_GROUP_SIZES = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
_NVLINK_RANKS = 8  # DeepEP assumes that this many consecutive ranks share a node
_MAX_ROUTES = 32  # of one token
_MAX_HIDDEN_WITHIN_NODE = 8176  # half of a token and a barrier must fit into 8 KiB of shared memory


def refusal(problem: str) -> str:
    return f"parallel.dispatcher=deepep cannot work, as {problem}. Set it to auto or alltoall"


def device_problem(device_type: str, dtype: str) -> str | None:
    if device_type != "cuda":
        return "DeepEP needs GPUs"
    return None if dtype == "bfloat16" else f"DeepEP needs model.dtype=bfloat16, not {dtype}"


def layout_problem(ep: int, etp: int) -> str | None:
    if ep == 1:
        return "DeepEP needs parallel.ep above 1"
    if ep * etp not in _GROUP_SIZES:
        return f"parallel.ep x etp is {ep * etp}, and DeepEP takes {', '.join(map(str, _GROUP_SIZES))}"
    return None


def nodes_problem(layout: Layout, nodes: Sequence[int]) -> str | None:
    """Checks that DeepEP's NVLink groups do not span nodes. `nodes` has each rank's node number."""
    run = min(layout.ep * layout.etp, _NVLINK_RANKS)
    for first in range(0, layout.world, run):
        if len(set(nodes[first : first + run])) > 1:
            return f"DeepEP needs the ranks {first} to {first + run - 1} on one node"
    return None


def model_problem(layout: Layout, hidden: int, active_experts: int) -> str | None:
    across_nodes = layout.ep * layout.etp > _NVLINK_RANKS
    multiple = 256 if across_nodes else 16
    if hidden % multiple:
        return f"the model's hidden size of {hidden} is no multiple of {multiple}"
    if hidden > _MAX_HIDDEN_WITHIN_NODE and not across_nodes:
        return f"the model's hidden size of {hidden} is above DeepEP's {_MAX_HIDDEN_WITHIN_NODE}"
    if active_experts * layout.etp > _MAX_ROUTES:
        return f"{active_experts} experts a token x parallel.etp={layout.etp} is above DeepEP's {_MAX_ROUTES}"
    return None
