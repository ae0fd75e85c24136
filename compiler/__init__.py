"""From `arch.json` to a bundle: IR, passes, partitions, kernels and ONNX."""
