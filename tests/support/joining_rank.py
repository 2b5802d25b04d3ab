"""On several ranks: joins a job under a low limit on open files, and notes its limits and groups' time-outs.

Arguments: a folder and a model.
"""

import json
import resource
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from megarl.distributed.layout import Layout
from megarl.distributed.startup import open_job
from megarl.models.gpt import BuildOptions, build_stages
from megarl.models.pretrained import Pretrained

folder, model = sys.argv[1:]
held, (_, hard) = psutil.Process().num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (held + 2, hard))
with open_job(2) as job:
    if mesh := job.trainers(Layout(1)):
        build_stages(Pretrained(model).architecture, BuildOptions(torch.float32, False, False, False), mesh)
    minutes = {
        group.group_desc: group._get_backend(job.device).options._timeout.total_seconds() / 60
        for group in dist.distributed_c10d._world.pg_map
        if not group.group_desc.endswith("GLOO") and group not in (job.group, mesh and mesh.group)
    }
    found = {"limits": resource.getrlimit(resource.RLIMIT_NOFILE), "minutes": minutes}
    Path(folder, f"{job.rank}.json").write_text(json.dumps(found))
