"""Tries a device's kernels on small random inputs, against the torch kernels in float32 on the CPU."""
