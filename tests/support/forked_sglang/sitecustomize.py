"""On the path, this has each SGLang server forked from one process that has already imported SGLang.

A server then starts in a few seconds, not in a minute. See `fork_server.py`.
"""

import os
import sys

if os.environ.get("SGLANG_USE_CPU_ENGINE") and sys.orig_argv[-1].endswith("sglang_launcher.py"):
    import fork_server

    os._exit(fork_server.stand_in_for_server())
