"""Running several sets of weights as one model."""
