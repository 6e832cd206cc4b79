"""Reading allocation traces, replaying them against the pools and drawing them."""
