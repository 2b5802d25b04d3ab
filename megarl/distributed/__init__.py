"""The job's ranks and process groups, and the exchange of metadata among ranks over gloo."""
