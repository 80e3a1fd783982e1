"""How well a model fits a data set."""
