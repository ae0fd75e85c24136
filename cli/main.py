"""The `gcodec` program."""

import sys
import warnings

from gcodec.runtime import program


def main() -> None:
    # These start sooner without typer, and are the same code as on a device.
    if sys.argv[1:2] and sys.argv[1] in program.FORWARDED:
        from gcodec.runtime import commands

        sys.exit(commands.main(sys.argv[1:]))
    from gcodec.cli.app import app

    # PyG causes this as it is imported, and nothing here runs TorchScript.
    warnings.filterwarnings("ignore", "`torch.jit.script` is not supported", FutureWarning)
    sys.exit(program.reporting_errors(app))
