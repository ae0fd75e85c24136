"""Writes partitions as standard ONNX. `export.export_partition` is the way in."""
