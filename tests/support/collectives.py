"""Notes the process group of every collective that runs."""

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.groups = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.groups.append(
                dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
            )
        return operator(*args, **kwargs or {})
