"""Devices, streams and events, over the small interface that each back end implements."""
