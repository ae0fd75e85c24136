"""The runtime as one file, so that a machine needs only Python and NumPy."""

import io
import zipfile
from pathlib import Path

import gcodec.runtime

# Any Python must be able to parse this, so that an old one can say what is wrong.
_MAIN = """\
import os
import sys

if sys.version_info < (3, 8):
    sys.exit("error: gcodec needs Python 3.8 or later; on JetPack 4, `apt install python3.8`")
try:
    import numpy
except ImportError:
    sys.exit("error: gcodec needs NumPy; install it with `%s -m pip install numpy`" % sys.executable)

from pathlib import Path

from gcodec.runtime.commands import main

sys.exit(main(sys.argv[1:], home=Path(os.path.dirname(sys.argv[0]))))
"""


def runtime_archive() -> bytes:
    """The same runtime always gives the same bytes."""
    # A regular package, so that it is not merged with a gcodec that is installed on the machine.
    members = {"__main__.py": _MAIN.encode(), "gcodec/__init__.py": b""}
    folder = Path(gcodec.runtime.__file__).parent
    for path in sorted(folder.rglob("*.py")):
        members[f"gcodec/runtime/{path.relative_to(folder)}"] = path.read_bytes()
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()
