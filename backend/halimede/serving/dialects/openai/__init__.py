"""OpenAI's API, with vLLM's extra fields and routes. A field that would be ignored is refused."""
