"""What a session and its providers share in a run: their protocol, profiling, stopping and output targets."""
