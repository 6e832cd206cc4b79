"""Serving other libraries from memferry's resources."""
