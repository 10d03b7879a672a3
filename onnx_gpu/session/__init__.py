"""A session and all that it owns: its options, its checks on a run's values, its providers and the executor."""
