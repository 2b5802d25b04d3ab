"""`megarl report`: runs' curves and trajectories in one HTML file that needs no network."""

from megarl.cli.report.page import write_report

__all__ = ["write_report"]
