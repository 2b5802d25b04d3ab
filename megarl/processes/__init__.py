"""Starts, limits, sandboxes and ends every process that runs a user's or a model's code.

| Module | Its job |
|---|---|
| `fork_server` | The parent's handle. It starts processes, and learns how each has ended. |
| `forking` | The fork server's main loop |
| `worker`, `serving` | A forked process that holds one object and answers calls: a grader, or environments |
| `sandbox`, `confinement` | An unprivileged forked process, for any code that evaluates a model's text |
| `retries` | Retries work whose failure is not the policy's fault |
| `stop_signals` | Whether a signal that stops the job has also invalidated the rollout in progress |
"""
