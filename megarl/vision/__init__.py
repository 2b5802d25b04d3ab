"""Image input: reading and storing images, and each family's vision tower and image processor."""
