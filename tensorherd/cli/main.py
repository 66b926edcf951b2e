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
        _fail(str(error), error.exit_status)
    except OSError as error:
        if not error.strerror:
            raise
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)


def _fail(message: str, status: int = 1) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
