"""Every Redis and RQ operation."""
