"""Images and videos: where they come from, how they are decoded, and what all families do with them."""
