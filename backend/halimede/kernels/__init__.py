"""One kernel interface and its back ends."""
