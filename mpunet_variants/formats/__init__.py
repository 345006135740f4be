"""One reader and writer for each format, behind one interface."""
