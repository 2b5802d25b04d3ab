"""What a run will need of memory, links and disk, worked out from shapes alone."""
