"""The three HTTP interfaces. Each reads a request into an `Ask`, and writes an `Answer`."""
