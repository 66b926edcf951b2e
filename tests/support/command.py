"""The installed `tensorherd` command."""

import os
import subprocess
import sys
from pathlib import Path

TENSORHERD = Path(sys.executable).with_name("tensorherd")


def run(*arguments, token=None, stdin="", env=None):
    environment = os.environ | ({"TENSORHERD_TOKEN": token} if token else {}) | (env or {})
    command = [TENSORHERD, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, input=stdin, capture_output=True, text=True, timeout=120, check=False
    )


def succeeds(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fails(*arguments, **options):
    """Return the error, which must be a message and not a traceback."""
    done = run(*arguments, **options)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr
