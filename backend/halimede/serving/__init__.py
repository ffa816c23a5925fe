"""The Triton adapter, the launcher and the gateway."""
