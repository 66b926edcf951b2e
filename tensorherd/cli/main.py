"""The entry point. A user's mistake ends in one line, and Ctrl-C in none."""

import gc
import sys

from tensorherd.cli.display import printable
from tensorherd.errors import TensorherdError

INTERRUPTED = 130


def main() -> None:
    try:
        gc.disable()  # Imports leave little garbage. Searching them for it, now and at the exit, slows a short command.
        from tensorherd.cli.app import app

        gc.freeze()
        gc.enable()
        app(prog_name="tensorherd")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except TensorherdError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        if not error.strerror:
            raise
        _fail(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    finally:
        gc.freeze()


def _fail(message: str, status: int = 1) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
