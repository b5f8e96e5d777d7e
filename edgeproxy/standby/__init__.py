"""`--standby`: an agent that serves from the cache, and only while no other agent runs."""
