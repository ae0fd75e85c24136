"""Runs `gcodec` in this process, which spares each command the seconds that torch and TVM take to load."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from gcodec.cli.main import main


def _run(arguments):
    printed = io.StringIO()
    # A command may import the user's file, and sets how warnings are shown.
    with mock.patch.multiple(sys, argv=["gcodec", *map(str, arguments)], path=list(sys.path)):
        with mock.patch("warnings.showwarning"), redirect_stdout(printed), redirect_stderr(printed):
            with pytest.raises(SystemExit) as stopped:
                main()
    return stopped.value.code or 0, printed.getvalue()


def succeeds(*arguments):
    status, printed = _run(arguments)
    assert status == 0, (arguments, printed)
    return printed


def fails(*arguments):
    status, printed = _run(arguments)
    assert status == 1 and printed.splitlines()[-1].startswith("error: "), (arguments, printed)
    return printed.splitlines()[-1]
