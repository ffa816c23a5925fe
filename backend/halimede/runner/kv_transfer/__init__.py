"""Reads KV blocks from another server's ranks."""
