"""From settings and a checkpoint to a loaded model."""
