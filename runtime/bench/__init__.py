"""The `bench` command: measures a loaded model."""
