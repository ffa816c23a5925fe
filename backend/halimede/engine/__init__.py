"""Scheduling and the step loop: plain Python, no tensors."""
