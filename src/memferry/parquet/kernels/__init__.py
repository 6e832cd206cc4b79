"""The Triton kernels. Every load and store is masked to the page, dictionary or output that it belongs to."""
