"""Changes to SGLang 1.0.1's own modules, made in memory and only in a server that runs on CPU."""
