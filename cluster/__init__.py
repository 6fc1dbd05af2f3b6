"""Everything around the engine: the Ray controller, the gateway, the clients and the command line."""
