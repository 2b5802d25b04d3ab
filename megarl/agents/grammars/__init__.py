"""Turns response schemas and `strict` tools into the grammar under which a reply is sampled."""
