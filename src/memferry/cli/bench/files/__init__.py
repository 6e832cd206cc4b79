"""`memferry bench files`: loading and saving raw files and checkpoints."""
