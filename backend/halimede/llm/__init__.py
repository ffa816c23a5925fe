"""Assembles the parts into a running engine, and the in-process API."""
