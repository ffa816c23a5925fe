"""What the load generator can drive: Triton's token form, an OpenAI-compatible server, an engine in this process."""
