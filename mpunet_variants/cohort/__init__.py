"""Finding, checking and splitting cases; the phantom."""
