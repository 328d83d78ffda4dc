"""The next command to run, spelled the way that this one was."""

import os
import shlex
import subprocess
import sys

_SCRIPTS = ("train", "test", "detect")


def command_line(command: str, *arguments: object) -> str:
    program = os.path.basename(sys.argv[0])
    if program == "darktorch":
        start = ["darktorch", command]
    elif program.removesuffix(".py") in _SCRIPTS and command in _SCRIPTS:
        start = ["python", os.path.join(os.path.dirname(sys.argv[0]), f"{command}.py")]
    else:
        start = ["python", "-m", "darktorch", command]
    words = [*start, *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
