"""`memferry bench loader`: the Loader and prefetch, alone and feeding a training step."""
