"""One validated EngineConfig from each dialect of settings. It also finds checkpoints and reads their descriptions."""
