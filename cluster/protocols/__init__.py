"""Other projects' protocols, each a translation onto the gateway's one request path."""
