"""Split prefill: one server reads a prompt and lends its KV pages, and another copies them and decodes."""
