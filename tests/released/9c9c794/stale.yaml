data: {sampler: unsolved}
env: {cls: "plugins.py:Uneven"}
rollout: {max_staleness: 2, top_k: 5, top_p: 0.9}
train: {steps: 5, replay_routing: true}
checkpoint: {keep: 3}
