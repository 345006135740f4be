"""Finding, checking and splitting cases; their cache and their fingerprint."""
