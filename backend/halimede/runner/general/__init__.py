"""The general path: decoder-only models with no native family, on transformers' code or their own."""
