"""Chooses each operation's kernel by checking and timing the candidates on the card at hand."""
