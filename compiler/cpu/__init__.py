"""The CPU back end, and the only part of gcodec that imports TVM."""
