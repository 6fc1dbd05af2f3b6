"""Takes requests, routes them to replicas, and streams the answers back."""
