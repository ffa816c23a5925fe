"""What the layers say to each other. Nothing here imports torch."""
