x: 1
epochs: 4
sweeper:
  entry: job:main
  usd_per_hour: 36
  dashboard: false
  wandb: {mode: disabled}
