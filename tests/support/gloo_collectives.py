"""Checks `megarl.compat.gloo` on three of four ranks, against values that each rank computes alone."""

import torch
import torch.distributed as dist

from megarl.compat import gloo

MEMBERS = [1, 2, 3]
ROWS = [2, 0, 3]  # for each member; an expert may get no tokens


def sent_by(member, rows):
    """A tensor that is not contiguous, whose small integers sum exactly in bfloat16."""
    return (torch.arange(4 * rows).view(4, rows).T + 10 * member).bfloat16()


def check(group):
    own, members = group.rank(), range(group.size())

    gathered = [torch.empty(rows, 4, dtype=torch.bfloat16) for rows in ROWS]
    gloo.all_gather(gathered, sent_by(own, ROWS[own]), group)
    assert all(torch.equal(gathered[member], sent_by(member, ROWS[member])) for member in members)

    gathered = torch.empty(6, 4, dtype=torch.bfloat16)
    gloo.all_gather_into_tensor(gathered, sent_by(own, 2), group)
    assert torch.equal(gathered, torch.cat([sent_by(member, 2) for member in members]))

    reduced = torch.empty(ROWS[own], 4, dtype=torch.bfloat16)
    gloo.reduce_scatter(reduced, sent_by(own, 5).split(ROWS), group)
    assert torch.equal(reduced, sum(sent_by(member, 5) for member in members).split(ROWS)[own])

    reduced = torch.empty(2, 4, dtype=torch.bfloat16)
    gloo.reduce_scatter_tensor(reduced, sent_by(own, 6), group)
    assert torch.equal(reduced, sum(sent_by(member, 6) for member in members).split(2)[own])


dist.init_process_group("gloo")
subgroup = dist.new_group(MEMBERS)
if dist.get_rank() in MEMBERS:
    check(subgroup)
dist.barrier()
dist.destroy_process_group()
