"""The entry point. A user's mistake ends in one line, and Ctrl-C in none."""

import sys

from tensorherd.cli.display import printable
from tensorherd.errors import TensorherdError

INTERRUPTED = 130


def main() -> None:
    try:
        from tensorherd.cli.app import app

        app(prog_name="tensorherd")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except TensorherdError as error:
        sys.exit(f"error: {printable(str(error))}")
    except OSError as error:
        if not error.strerror:
            raise
        sys.exit(printable(": ".join(map(str, filter(None, ("error", error.filename, error.strerror))))))
