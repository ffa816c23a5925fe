"""The project's own benchmarks, which compare it with its peers and its targets. `measure` has what users run."""
