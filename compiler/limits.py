"""The sizes past which an architecture is refused. `docs/architectures.md` lists them."""

FILE_BYTES = 4 << 20
OPERATIONS = 256
LIST_ITEMS = 64
NODES = 1 << 22
EDGES = 1 << 28
NEIGHBOURS = 1024
WIDTH = 1 << 16
SLOPE = 1000
PARAMETERS = 1 << 28
# Kernels index with 32-bit integers, and a frame gives its payload's length in one.
VALUE_ELEMENTS = 1 << 29
PAYLOAD_BYTES = (1 << 32) - 1
