"""One step: from a plan, through fixed buffers, to tokens."""
