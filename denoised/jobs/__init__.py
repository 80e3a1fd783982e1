"""What a job is, and every Redis operation on one. No torch, no HTTP."""
