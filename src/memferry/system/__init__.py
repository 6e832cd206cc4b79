"""What memferry needs from the operating system: limits, pages and threads that run without the GIL."""
