"""A step plan in, tokens out."""
