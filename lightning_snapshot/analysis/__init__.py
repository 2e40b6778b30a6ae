"""Judging and combining what training produced."""
