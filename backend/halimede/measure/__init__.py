"""Load tests, sweeps, evaluation, verification and the GPU check."""
