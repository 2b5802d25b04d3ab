data: {train: prompts.jsonl}
reward: {fn: "plugins.py:reward"}
algorithm: {kl_coef: 0.05}
train: {prompts_per_update: 2}
log: {trajectories: [csv, "plugins.py:Logger"]}
