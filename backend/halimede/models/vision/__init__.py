"""What the models that see images share. The families are under `halimede.vision`."""
