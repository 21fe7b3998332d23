x: 0
epochs: 2
sweeper:
  entry: job:main
  grid: {x: 'tag(log, interval(3, 30))', epochs: [2, 3]}
  metric: {name: total, goal: maximize}
  search: {method: tpe, runs: 3, startup_runs: 2}
  early_stop: {min_steps: 2}
  resources: {gpus: 0, per_gpu: 1}
  dashboard: false
  wandb: {mode: disabled}
