"""One thin file for each command, and the executors that spread their work."""
