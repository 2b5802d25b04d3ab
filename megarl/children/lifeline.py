"""A shell that acts when this process ends, even by SIGKILL, since a pipe closes then."""

import subprocess


def shell_reading_from_us(script: str, *arguments: str) -> subprocess.Popen[bytes]:
    """It leads a process group of its own, which signals to ours do not reach. `$1` is the first argument."""
    command = ["/bin/sh", "-c", script, "sh", *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, process_group=0)


def dismiss(shell: subprocess.Popen[bytes]) -> None:
    shell.kill()
    shell.wait()
    if shell.stdin:
        shell.stdin.close()
