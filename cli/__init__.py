"""The `gcodec` command: parses arguments and prints results."""
