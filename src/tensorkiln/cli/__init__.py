"""The command line."""

from tensorkiln.cli.app import main

__all__ = ["main"]
