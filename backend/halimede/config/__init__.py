"""One validated EngineConfig, and a reader for each dialect of settings."""
