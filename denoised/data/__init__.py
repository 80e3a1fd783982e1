"""Data sets as people have them, read into one form. No torch."""
