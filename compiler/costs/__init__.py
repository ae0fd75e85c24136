"""What an architecture will cost on a device, an edge and a link, and where its cuts are cheapest."""

# Raise it with any change to how long kernels take. Older tables and predictors are then refused.
KERNEL_VERSION = 1
