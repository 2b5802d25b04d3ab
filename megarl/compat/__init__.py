"""Everything that exists only because of an upstream gap or version."""
