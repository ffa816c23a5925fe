"""The Triton backend, and the programs that run it."""
