"""A bar for each pass of tasks: on a terminal, in a notebook, or not at all."""

import collections
import contextlib
import html
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeAlias

# Called as each task ends, from any thread, with the rows that it handled.
Advance: TypeAlias = Callable[[int], None]


class Progress:
    """Shows nothing."""

    @contextlib.contextmanager
    def bar(self, label: str, tasks: int) -> Iterator[Advance]:
        yield lambda rows: None

    def say(self, message: str) -> None:
        pass


def progress_for(wanted: bool | None) -> Progress:
    """By default there are bars where someone is watching, and none in a pipe."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if wanted is not False and hasattr(shell, "kernel"):
        return _Notebook()
    return _Terminal() if wanted or (wanted is None and sys.stderr and sys.stderr.isatty()) else Progress()


class _Bars(Progress):
    def __init__(self) -> None:
        self._seen: collections.Counter[str] = collections.Counter()

    def numbered(self, label: str) -> str:
        """A second pass of the same kind would otherwise look as if the first had begun again."""
        self._seen[label] += 1
        return label if self._seen[label] == 1 else f"{label}, pass {self._seen[label]}"


class _Terminal(_Bars):
    def __init__(self) -> None:
        from rich.console import Console

        super().__init__()
        self.console = Console(stderr=True, force_jupyter=False)

    @contextlib.contextmanager
    def bar(self, label: str, tasks: int) -> Iterator[Advance]:
        from rich import progress

        columns = (
            progress.TextColumn("{task.description:<18}", markup=False),
            # Short of 80 columns: the `^C` that a terminal echoes would wrap a full line, which is then drawn twice.
            progress.BarColumn(24),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[rows]:>13,} rows"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
        )
        total, lock = 0, threading.Lock()
        with progress.Progress(*columns, console=self.console, refresh_per_second=4, redirect_stdout=False) as bars:
            bar = bars.add_task(self.numbered(label), total=tasks, rows=0)

            def advance(rows: int) -> None:
                nonlocal total
                with lock:
                    total += rows
                    bars.update(bar, advance=1, rows=total)

            yield advance

    def say(self, message: str) -> None:
        self.console.print(message, markup=False, highlight=False)


class _Notebook(_Bars):
    """Plain HTML, which needs no widget extension."""

    @contextlib.contextmanager
    def bar(self, label: str, tasks: int) -> Iterator[Advance]:
        from IPython.display import display

        label = self.numbered(label)
        began = shown = time.monotonic()
        done, total, lock = 0, 0, threading.Lock()

        def page() -> dict[str, str]:
            spent = time.monotonic() - began
            clock = (
                f"{spent:,.0f} s" if done == tasks else f"{spent / done * (tasks - done):,.0f} s left" if done else ""
            )
            text = f"{total:,} rows {clock}"
            bar = f'<progress value="{done}" max="{tasks}"></progress>'
            return {"text/plain": f"{label} {text}", "text/html": f"{html.escape(label)} {bar} {text}"}

        handle = display(page(), raw=True, display_id=True)

        def advance(rows: int) -> None:
            nonlocal done, total, shown
            with lock:
                done, total = done + 1, total + rows
                if done == tasks or time.monotonic() - shown > 0.25:
                    shown = time.monotonic()
                    handle.update(page(), raw=True)

        yield advance

    def say(self, message: str) -> None:
        sys.stderr.write(message + "\n")
