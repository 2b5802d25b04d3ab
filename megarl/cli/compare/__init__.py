"""`megarl compare`: finds where the engine, the trainer and transformers disagree."""
