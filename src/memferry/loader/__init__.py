"""Batches for training, read ahead of the loop that uses them."""
