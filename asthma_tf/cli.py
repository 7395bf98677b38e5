"""The entry point of every command: --help, flag parsing, and error messages without a traceback."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from asthma_tf import console, runtime
from asthma_tf.config import flags
from asthma_tf.errors import SettingsError, UserError
from asthma_tf.runs import migration


def run_command(
    main: Callable[[dict[str, Any]], None],
    usage: str | None,
    flag_names: Sequence[str],
    required_flags: Sequence[str] = (),
    takes_paths: bool = False,
) -> None:
    """Calls `main` with the flags on the command line. Positional arguments are passed as "paths"."""
    if {"--help", "-h", "--helpfull", "--helpshort"} & set(sys.argv[1:]):
        print(f"{usage}\nFlags (--flagfile=FILE reads them from a file):\n{flags.format_help(flag_names)}")
        return
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(runtime.GC_THRESHOLD)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        flag_values, paths = flags.parse_arguments(flag_names, sys.argv[1:], migration.migrate_flag_file)
        for name in required_flags:
            if not flag_values.get(name):
                raise SettingsError(f"--{name} is required. See --help.")
        if paths and not takes_paths:
            raise SettingsError(f"Unexpected argument {paths[0]!r}. Flags are written --name=value.")
        with console.log_to_stdout(), runtime.preserve_root_logger():
            main({**flag_values, "paths": paths} if takes_paths else flag_values)
    except KeyboardInterrupt as interrupt:
        _exit_with_error("Stopped.", interrupt, 130)
    except BrokenPipeError:
        # A reader such as `head` closed the pipe. Without this, the flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except SettingsError as error:
        _exit_with_error(f"error: {error}", error, 2)
    except (UserError, OSError) as error:
        _exit_with_error(f"error: {error}", error, 1)


def _exit_with_error(message: str, error: BaseException, exit_code: int) -> NoReturn:
    print("\n".join([message, *getattr(error, "__notes__", [])]), file=sys.stderr)
    sys.exit(exit_code)
