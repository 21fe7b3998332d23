# A SkyPilot task file: what a rented GPU machine needs besides the project.
# sweeper chooses the cloud and the GPU, sends the project, and installs the packages that it imports or lists
# in requirements.txt. So most sweeps need nothing here. See docs/where/clouds.md.

# resources:
#   image_id: docker:nvidia/cuda:13.0.0-base-ubuntu24.04   # the default is the cloud's own GPU image

# envs:
#   HF_HOME: /tmp/hf   # not for secrets: name those in sweeper.cloud.results_env

# file_mounts:
#   ~/data: ~/datasets/mine   # there: here. It is uploaded on paid time, so prefer fetching it in sweeper.prepare

# Runs once on each machine, in the project, with the sweep's Python environment active.
# setup: |
#   sudo apt-get install -y ffmpeg
