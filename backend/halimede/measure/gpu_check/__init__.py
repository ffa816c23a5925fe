"""`make gpu-check`: everything about the GPU path that only a GPU can show. It has run only on the interpreter."""
