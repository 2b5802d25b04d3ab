"""The `megarl` command: `check`, `doctor`, `export`, `export-sft`, `report` and `torchrun`."""
