"""The cyclic learning rate and its snapshots."""
