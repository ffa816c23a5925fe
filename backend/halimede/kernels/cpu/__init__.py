"""The CPU kernels: Numba, vectorised for the host. Every output is summed in one order, whatever the batch."""
