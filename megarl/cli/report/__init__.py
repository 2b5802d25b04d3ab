"""`megarl report`: runs' curves and trajectories in one HTML file that needs no network."""
