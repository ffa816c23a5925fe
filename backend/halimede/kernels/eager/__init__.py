"""What the back ends on torch tensors share. They run a step's Python again at every step, or replay it as a graph."""
