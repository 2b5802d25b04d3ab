"""`SCRIPT ARGUMENT ...` runs a file as the main program, for launchers that take only a module."""

import runpy
import sys

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
