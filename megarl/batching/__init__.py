"""Plans a step's micro-batches, packs this rank's into prefix trees, and runs attention over them."""
