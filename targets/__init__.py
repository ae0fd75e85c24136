"""What a machine is, and how to link for it and run its code."""
