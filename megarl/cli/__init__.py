"""The `megarl` command: `check`, `doctor`, `export` and `report`."""
