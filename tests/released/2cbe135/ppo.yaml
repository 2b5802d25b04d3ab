data: {train: prompts.jsonl}
reward: {fn: "plugins.py:reward"}
algorithm: {estimator: gae, lam: 0.9, kl_coef: 0.1, kl_in: reward, kl_target: 0.001, kl_horizon: 16}
critic: {lr: 0.01}
