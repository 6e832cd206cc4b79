"""Moving arrays: the staging pipeline and the calls that use it."""
