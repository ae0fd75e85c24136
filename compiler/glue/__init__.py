"""The C that every library is linked with: the public interface, the CPU check and the thread pool."""

from pathlib import Path

GLUE = Path(__file__).parent
