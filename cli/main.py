"""The `gcodec` program."""

import sys

from gcodec.runtime import program


def main() -> None:
    # These start sooner without typer, and are the same code as on a device.
    if sys.argv[1:2] and sys.argv[1] in program.FORWARDED:
        from gcodec.runtime import commands

        sys.exit(commands.main(sys.argv[1:]))
    from gcodec.cli.app import app

    sys.exit(program.reporting_errors(app))
