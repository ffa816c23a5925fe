"""Compares a system under test with a reference."""
