"""How a command shows warnings, and ends when it fails: one message on stderr, and a status that is not 0."""

import io
import sys
import warnings
from typing import Any

import click

from dz.cli import hints, options, terminal
from dz.errors import DzError, DzWarning

INTERRUPTED = 130  # What a shell reports for Ctrl-C.

# Keys of `click.Context.meta`, which a command sets once it knows.
FROM_FILE = "dz.from_file"
RESUMES = "dz.resumes"


class ReportingGroup(click.Group):
    """The subcommands, whose warnings and errors are shown as messages with the flags that remedy them."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        shown: set[str] = set()

        def show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
            if str(message) not in shown:
                shown.add(str(message))
                terminal.tell("Warning", str(message) + self._remedies(ctx, message))

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.simplefilter("always", DzWarning)
            warnings.showwarning = show_warning
            try:
                return super().invoke(ctx)
            except KeyboardInterrupt:
                resume = " Run the same command again: it will resume." if RESUMES in ctx.meta else ""
                click.echo(f"\nInterrupted.{resume}", err=True)
                ctx.exit(INTERRUPTED)
            except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
                raise
            except Exception as error:
                if ctx.params["traceback"]:
                    raise
                if isinstance(error, DzError):
                    terminal.tell("Error", _without_frames(str(error)) + self._remedies(ctx, error))
                else:
                    terminal.tell("Error", f"{type(error).__name__}: {error}\n`dz --traceback …` shows where.")
                ctx.exit(1)

    def _remedies(self, ctx: click.Context, problem: object) -> str:
        """A line with the flags for a problem's hint, or nothing."""
        if not isinstance(problem, DzError | DzWarning):
            return ""
        # Whatever command finds a store damaged, the remedy is to build it again.
        usable = [option for option in self.commands["build"].params if options.section_of(option) == options.WRITING]
        for option in self.commands[ctx.invoked_subcommand or "build"].params:
            if FROM_FILE not in ctx.meta or options.section_of(option) not in options.FOR_DATA_FILES:
                usable.append(option)
        flags = hints.flags_for(problem.hint, usable)
        return f"\nOn the command line: {'; '.join(flags)}" if flags else ""


def _without_frames(message: str) -> str:
    """The message for a user's function ends in a traceback. Its last frame and the exception are enough here."""
    head, found, frames = message.partition("\n\nTraceback (most recent call last):\n")
    return f"{head}\n  File {frames.rpartition('  File ')[2]}" if found else message
