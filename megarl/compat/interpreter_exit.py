"""Python 3.11 and 3.12 wait at exit for every thread of a `ThreadPoolExecutor`, even a stuck one."""

import os
import sys
import threading
import time
import traceback

_EXIT_TIMEOUT_SECONDS = 10


def outlive_stuck_threads() -> None:
    """Forces the process to exit if stuck threads still hold it up some seconds after the program's end."""
    exiting = threading.Event()

    def watch() -> None:
        exiting.wait()
        time.sleep(_EXIT_TIMEOUT_SECONDS)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        # `threading._shutdown` is where the interpreter joins the threads.
        if frame and any(entry.name == "_shutdown" for entry in traceback.extract_stack(frame)):
            print("warning: exiting without the stuck threads of an environment", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    # `ThreadPoolExecutor` registers its join in the same way, and later hooks run first.
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
