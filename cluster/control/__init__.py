"""Places, starts, watches and replaces replicas, on Ray."""
