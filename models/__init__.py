"""Model definitions: everything that one rank needs to hold and run its shard."""
