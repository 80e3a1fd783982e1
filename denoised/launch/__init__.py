"""Starting processes and keeping them running."""
