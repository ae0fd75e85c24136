"""The edge server."""
