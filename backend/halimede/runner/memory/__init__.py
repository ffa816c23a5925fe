"""How a rank's memory is shared out."""
