"""What Qwen's vision families share."""
