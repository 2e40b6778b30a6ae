"""Training one model toward an ensemble."""
