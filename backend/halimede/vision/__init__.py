"""A folder for each family that sees images: its `settings`, `processor` and `model`. `config/vision.py` lists them."""
