"""Turns files, sensor frames and sentences into samples. Training and deployment share it."""
