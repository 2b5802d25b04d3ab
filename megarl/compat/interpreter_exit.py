"""Python 3.11 and 3.12 wait at exit for every thread of a `ThreadPoolExecutor`, even a stuck one."""

import os
import sys
import threading
import time
import traceback

_PATIENCE_SECONDS = 10


def outlive_stuck_threads() -> None:
    """If threads keep the interpreter from exiting once the program has ended, exits without them."""
    exiting = threading.Event()

    def watch() -> None:
        exiting.wait()
        time.sleep(_PATIENCE_SECONDS)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame and any(each.name == "_shutdown" for each in traceback.extract_stack(frame)):  # threading's
            print("warning: exiting without the stuck threads of an environment", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    # The pools' own hook is registered in this way. Later hooks run first.
    threading._register_atexit(exiting.set)  # type: ignore[attr-defined]
