"""How a command ends when it does not succeed: one message on stderr, and a status that is not 0."""

import io
import sys
import warnings
from typing import Any

import click

from dz.cli import hints, terminal
from dz.errors import DzError, DzWarning

INTERRUPTED = 130  # What a shell reports for Ctrl-C.

# Keys of `click.Context.meta`, which a command sets once it knows.
FROM_FILE = "dz.from_file"
RESUMES = "dz.resumes"


class Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        def explained(message: object) -> str:
            return hints.with_flags(str(message), source_flags=FROM_FILE not in ctx.meta)

        seen: set[str] = set()

        def show(message: Warning | str, *details: Any, **more: Any) -> None:
            if str(message) not in seen:
                seen.add(str(message))
                terminal.tell("Warning", explained(message))

        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings():
            warnings.simplefilter("always", DzWarning)
            warnings.showwarning = show
            try:
                return super().invoke(ctx)
            except KeyboardInterrupt:
                resume = " Run the same command again: it will resume." * (RESUMES in ctx.meta)
                click.echo(f"\nInterrupted.{resume}", err=True)
                ctx.exit(INTERRUPTED)
            except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
                raise
            except Exception as error:
                if ctx.params["traceback"]:
                    raise
                if isinstance(error, DzError):
                    terminal.tell("Error", explained(_without_frames(str(error))))
                else:
                    terminal.tell("Error", f"{type(error).__name__}: {error}\n`dz --traceback …` shows where.")
                ctx.exit(1)


def _without_frames(message: str) -> str:
    """The message for a user's function ends in a traceback. Its last frame and the exception are enough here."""
    head, found, frames = message.partition("\n\nTraceback (most recent call last):\n")
    return f"{head}\n  File {frames.rpartition('  File ')[2]}" if found else message
