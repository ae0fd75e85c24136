"""The dispatcher, which chooses a zoo's model and mapping for each request."""
