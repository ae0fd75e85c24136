"""The `gcodec` program."""

import sys

from gcodec.runtime import commands


def main() -> None:
    # These start sooner without typer, and are the same code as on a device.
    if sys.argv[1:2] and sys.argv[1] in commands.FORWARDED:
        sys.exit(commands.main(sys.argv[1:]))
    from gcodec.cli.app import app

    sys.exit(commands.reporting_errors(app))
