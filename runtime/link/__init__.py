"""The link between a device and its edge."""
