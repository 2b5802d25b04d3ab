"""The job, its trainers and its engine replicas, and communication among them on the host."""
