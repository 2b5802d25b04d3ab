"""The `code` reward. A reply's program and the row's tests run in two sandboxed processes.

| Module | Runs in | Its job |
|---|---|---|
| `cases` | The grader | Reads the tests of a row, in the formats of common data sets |
| `reward` | The grader | Starts the two processes for each case, and scores |
| `program` | The program's process | Runs the program, and answers the tests' calls |
| `testing` | The tests' process | Runs the tests |
| `values`, `calls` | Both | What passes between the two: plain values, and calls |
"""
