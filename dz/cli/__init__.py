"""The `dz` command. Each subcommand imports what it needs when it runs, so that `--help` comes at once."""

from dz.cli.commands import main

__all__ = ["main"]
