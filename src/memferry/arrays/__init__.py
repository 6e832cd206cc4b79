"""Arrays: our own, other libraries', and trees of them."""
