"""What a model runs on: the interfaces here, and a back end in each of `cpu`, `gpu` and `reference`."""
