"""The forms of weights that every back end takes."""
