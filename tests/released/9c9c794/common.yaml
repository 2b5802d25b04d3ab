# Paths are relative to this folder.
model: {path: model}
data: {train: prompts.jsonl}
rollout: {prompts_per_step: 2, group_size: 4, max_new_tokens: 6, temperature: 0.8, save: true}
train: {steps: 3, lr: 0.01, eps: 0.01, micro_batch_tokens: 64}
checkpoint: {every: 2}
