x: 0
epochs: 1
sweeper:
  entry: job:main
  grid: {x: [4, 5]}
  metric: {name: total}
  search: {method: tpe, runs: 50, startup_runs: 1}
  resources: {gpus: 0, per_gpu: 1}
  dashboard: false
  wandb: {mode: disabled}
