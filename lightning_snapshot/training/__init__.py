"""What the callbacks need of a Trainer."""
