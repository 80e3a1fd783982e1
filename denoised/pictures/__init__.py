"""Reading, writing and arranging pictures, without torch."""
