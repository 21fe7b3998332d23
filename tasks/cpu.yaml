# A SkyPilot task file: what a rented machine without GPUs needs besides the project.
# It is the default when sweeper.resources.gpus is 0, and takes the same keys as gpu.yaml. See docs/where/clouds.md.

# envs:
#   HF_HOME: /tmp/hf   # not for secrets: name those in sweeper.cloud.results_env

# Runs once on each machine, in the project, with the sweep's Python environment active.
# setup: |
#   sudo apt-get install -y libgomp1
