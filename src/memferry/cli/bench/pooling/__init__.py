"""`memferry bench pooling`: small trainings whose every batch takes host, pinned and device buffers."""
