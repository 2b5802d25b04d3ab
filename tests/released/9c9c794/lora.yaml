reward: {fn: ["plugins.py:reward", "plugins.py:brevity"], weights: [1, 0.5]}
lora: {rank: 2, alpha: 8}
algorithm: {kl_coef: 0.05}
train: {recompute: true}
