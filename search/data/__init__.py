"""Reads labelled data sets. Only the PyG reader needs torch."""
