"""What a model writes in its reply: reasoning, text and tool calls. A format is described once, in `formats.py`."""
