"""Puts bundles on other machines, over the system's ssh."""
