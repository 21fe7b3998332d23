lr: 0
sweeper:
  command: [python, script.py]
  grid: {lr: [1e-1, 0.50]}
  resources: {gpus: 0}
  dashboard: false
  wandb: {mode: disabled}
