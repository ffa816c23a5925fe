"""The CPU kernels in which tokens meet."""
