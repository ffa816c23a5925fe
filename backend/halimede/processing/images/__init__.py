"""Images: where they come from, how they are decoded, and each model's way to cut them into tokens."""
