"""`memferry bench alloc`: allocating and freeing, pinning, waste, and NumPy on our pool."""
