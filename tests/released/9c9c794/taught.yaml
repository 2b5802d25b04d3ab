env: {cls: "plugins.py:Uneven"}
teacher: {url: "http://127.0.0.1:30000", coef: 0.5}
rollout: {max_staleness: 1, temperature: 1}
train: {replay_routing: true}
checkpoint: {every: 0}
