"""The local engine, which runs inside the trainer's process with the whole model on each rank."""
