"""Draft models and heads, on the ranks of the last stage."""
