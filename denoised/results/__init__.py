"""Where a job's pictures are kept, and the forms in which they are handed out."""
