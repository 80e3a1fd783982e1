"""The mathematics of noising: the schedule, the forward process and the variational bound."""
