"""Post-hoc EMA: choosing the length of an average after training."""
