"""From a step's metadata to the micro-batches that this rank computes."""
