"""From a checkpoint on disk to one rank's model in memory."""
