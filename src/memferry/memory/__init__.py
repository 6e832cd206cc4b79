"""Buffers, the resources that they come from, and which resource is in force."""
