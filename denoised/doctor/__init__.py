"""`denoised doctor`: whether this host can serve, and what to do if it cannot."""
