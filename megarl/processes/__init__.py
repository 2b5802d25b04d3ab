"""The one way to start, fork, limit, confine and end a process that runs a user's or a model's code.

| Module | Its job |
|---|---|
| `fork_server` | The parent's handle. It starts processes, and learns how each has ended. |
| `forking` | The fork server's own loop |
| `worker`, `serving` | A forked process that holds one object and answers calls: a grader, or environments |
| `sandbox`, `confinement` | A forked process without rights, for whatever evaluates a model's text |
| `retries` | Repeats work that has failed through no fault of the policy's |
| `stop_signals` | Whether a signal that stops the job has also spoilt work in progress |
"""
