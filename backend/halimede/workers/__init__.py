"""Rank processes: start, drive, watch."""
