"""Learns a system's latency and energy from architectures that were measured on it."""
