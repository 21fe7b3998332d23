x: 0
sweeper:
  entry: job:main
  dashboard: false
  wandb:
    mode: disabled
  grid:
    x:
    - 1
    - 2
    - 3
  resources:
    gpus: 0
    per_gpu: 1
  metric:
    name: total
    goal: maximize
  takes:
    gpu: cpu
    time: 10m
  checkpoint_every: 0s
  stop_grace: 1s
  heartbeat_timeout: 15s
  retries: 0
  cloud:
    budget_usd: 5
    clouds:
    - paperspace
    results: standin:///srv/work/test_a_fleet_loses_a_machine_a0/bucket
    max_leases: 2
    finish_within: 30m
    mirror_checkpoints_every: 2s
