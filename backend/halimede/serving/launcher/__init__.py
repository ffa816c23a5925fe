"""What `halimede serve` runs: Triton under supervision, and the gateway in front of it."""
