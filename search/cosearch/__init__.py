"""Searches for architectures together with their mappings."""
