"""The OpenAI API, in front of Triton or of an engine in this process. It reads no model files."""
