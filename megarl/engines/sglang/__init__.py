"""Real SGLang servers, started by the run and driven over HTTP. The trainer never imports SGLang."""
