"""Made-up scans: phantoms."""
