"""How CPU kernels are written, compiled and run on threads."""
