"""Cache tiers: places beside the device that keep pages by their hash."""
