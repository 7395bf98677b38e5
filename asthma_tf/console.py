"""Terminal output: log messages, progress bars, and the formatting of tables, lists and commands."""

import contextlib
import logging
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

_NON_TTY_DELAY_SECONDS = 30  # delay and refresh interval of a progress bar when stderr is not a terminal
_PACKAGE_LOGGER = logging.getLogger("asthma_tf")


class _StdoutHandler(logging.Handler):
    """Writes above any progress bar. Unlike StreamHandler, it propagates BrokenPipeError."""

    def emit(self, record: logging.LogRecord) -> None:
        # The handler has its own lock. An interrupt while tqdm acquires its lock would raise RuntimeError.
        tqdm.write(record.getMessage(), nolock=True)
        sys.stdout.flush()


@contextlib.contextmanager
def log_to_stdout() -> Iterator[None]:
    """Prints the package's progress messages, which are logged at INFO. Only the commands call this."""
    handler = _StdoutHandler()
    _PACKAGE_LOGGER.addHandler(handler)
    try:
        with set_log_level(logging.INFO):
            yield
    finally:
        _PACKAGE_LOGGER.removeHandler(handler)


@contextlib.contextmanager
def set_log_level(level: int) -> Iterator[None]:
    previous_level = _PACKAGE_LOGGER.level
    _PACKAGE_LOGGER.setLevel(level)
    try:
        yield
    finally:
        _PACKAGE_LOGGER.setLevel(previous_level)


def track_progress(title: str, items: Iterable[Any] | None = None, total: int | None = None) -> tqdm:
    """Returns a progress bar on stderr. Outside a terminal, it appears only for a long operation."""
    bar_format = "{desc} {bar} {n_fmt}/{total_fmt}, {remaining} left"
    delay = 0.1 if sys.stderr.isatty() else _NON_TTY_DELAY_SECONDS
    return tqdm(
        items, title, total, False, mininterval=delay, delay=delay, bar_format=bar_format, dynamic_ncols=True
    )


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a Markdown table with aligned columns, for a terminal or a file."""
    cells = [[escape_markdown(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths, strict=True)) + " |" for row in cells)


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\|<`*]|(?<=\])\()", r"\\\1", " ".join(text.split()))


def format_list(items: Sequence[str], max_items: int = 12) -> str:
    """Returns "a, b and c", or "a, b and 5 more" if there are more than `max_items`."""
    if len(items) > max_items:
        items = [*items[: max_items - 1], f"{len(items) - max_items + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def format_command(module: str, *arguments: str) -> str:
    """Returns a shell command, with this interpreter's path unless its virtual environment is active."""
    python = Path(sys.executable)
    if os.environ.get("VIRTUAL_ENV") == sys.prefix:
        python = Path("python")
    elif python.is_relative_to(Path.cwd()):
        python = python.relative_to(Path.cwd())
    command = [str(python), "-m", module, *arguments]
    return subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)
