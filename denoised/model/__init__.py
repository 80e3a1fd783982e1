"""The mathematics and the network. Knows nothing of jobs, Redis or HTTP."""
