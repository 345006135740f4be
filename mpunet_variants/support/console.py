"""Messages, tables and progress bars."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console

from mpunet_variants.errors import MpvWarning

LOG_LINE_SECONDS = 30  # where output is a file, a line this often stands in for the bar

# No markup: file names with brackets must print as they are. The command line turns `quiet` off.
console = Console(markup=False, highlight=False, emoji=False, quiet=True)


def set_verbose(verbose: bool = True) -> None:
    """Print progress, tables and next steps, as the command line does. The library is silent until then."""
    console.quiet = not verbose


def say(message: str) -> None:
    console.print(message, soft_wrap=True)


def warn(message: str) -> None:
    warnings.warn(message, MpvWarning, stacklevel=2)


def notice(message: str) -> None:
    """Say what was passed over or moved. Where nothing is printed, it becomes a warning."""
    if console.quiet:
        warn(message)
    else:
        say(message)


def listed(names: Iterable[object], most: int = 8) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def say_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    if console.quiet:
        return
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row))
    say(title)
    console.print(table)


@contextmanager
def progress(title: str) -> Iterator[Callable[[float, str], None]]:
    """Yield `update(fraction done, note)`, which shows the time left."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn(title, markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=console.quiet or not console.is_terminal,
    )
    task = bar.add_task("", total=1)
    first: tuple[float, float] | None = None
    logged = time.monotonic()

    def update(fraction: float, note: str) -> None:
        nonlocal first, logged
        now = time.monotonic()
        first = first or (now, fraction)
        if fraction > first[1]:
            left = (now - first[0]) * (1 - fraction) / (fraction - first[1])
            note = f"{timedelta(seconds=round(left))} left  {note}"
        bar.update(task, completed=fraction, description=note)
        if not console.is_terminal and now - logged > LOG_LINE_SECONDS:
            logged = now
            say(f"{title} {fraction:.0%}  {note}")

    if not bar.disable:
        bar.start()
    try:
        yield update
    finally:
        if not bar.disable:
            bar.stop()
