"""The operations in which tokens meet: the write to the cache, attention, and the gated delta rule."""
