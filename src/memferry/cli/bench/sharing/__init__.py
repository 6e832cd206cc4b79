"""`memferry bench sharing`: several libraries on one GPU, with and without `share`."""
