"""One generator for each kind of kernel, written with TVMScript's builder and parameterised by the target."""
