"""On the path, this has an SGLang server fork its processes. Else each spends 15 s on the same imports."""

import multiprocessing
import os

if os.environ.get("SGLANG_USE_CPU_ENGINE"):
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda method, force: None
