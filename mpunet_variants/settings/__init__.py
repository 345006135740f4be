"""Every setting of a project, and the file that holds them."""
