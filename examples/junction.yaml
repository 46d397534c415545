serving: junction:Junction
algo: ppo
max_steps: 12000
gamma: 0.9
lr: 2e-3
