"""The APIs. A dialect reads its requests into the one schema, and writes that schema's responses in its own shape."""
