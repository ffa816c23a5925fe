"""Models that see images: a text family on the kernels, and an encoder in torch."""
