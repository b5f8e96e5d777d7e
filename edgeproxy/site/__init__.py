"""The group looks after itself: who is alive, how to reach them, and who holds the gateway address."""
