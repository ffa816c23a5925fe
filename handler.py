"""Hugging Face Inference Endpoints runs this file if it lies beside a model's config.json.

Halimede must be installed there: name it in the repository's requirements.txt. See docs/models.md.
"""

from halimede import EndpointHandler

__all__ = ["EndpointHandler"]
