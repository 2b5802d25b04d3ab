"""The generation service, which turns prompts into scored groups of episodes.

A request passes these modules from top to bottom:

| Module | Its job |
|---|---|
| `remote` | Under `rollout.ranks`, carries the trainers' commands to the ranks that generate |
| `service` | Collects one step's rollout, or one evaluation |
| `hosts` | Gives the engine the current weights and its device memory, and restarts lost replicas |
| `collector`, `scheduler` | Decides which prompts start on which replica, until the step has its groups |
| `group_runner` | Plays and scores each episode, with the runner and the scorer of its `DataSplit` |
| `pausable` | Passes the episode's requests to the engine, but holds them back during a weight sync |
"""
