"""SGLang servers that the run starts and drives over HTTP. The trainer never imports SGLang."""
