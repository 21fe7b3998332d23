x: 0
epochs: 4
sweeper:
  entry: job:main
  grid: {x: [1, 3]}
  resources: {per_gpu: 1}
  checkpoint_every: 0s
  cloud: {budget_usd: 5, clouds: [vast]}
  dashboard: false
  wandb: {mode: disabled}
