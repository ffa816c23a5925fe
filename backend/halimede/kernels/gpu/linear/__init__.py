"""Matrix products on a device: a method for each layout of weights, over one tiled kernel and the libraries'."""
