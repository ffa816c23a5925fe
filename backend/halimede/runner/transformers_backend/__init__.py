"""The transformers backend: decoder-only models with no native family, on transformers' code or their own."""
