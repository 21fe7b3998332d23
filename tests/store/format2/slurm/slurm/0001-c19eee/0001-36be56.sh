#!/bin/bash
#SBATCH --job-name=sweeper-slurm-45ec67e2
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=2
#SBATCH --mem=9216M
#SBATCH --output=/srv/work/test_slurm_jobs_lose_a_node_an0/project/sweeps/slurm/slurm/0001-c19eee/%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --export=ALL
set -e
cd /srv/work/test_slurm_jobs_lose_a_node_an0/project
exec /srv/sweeper/.venv/bin/python -P -m sweeper.programs slurm-job /srv/work/test_slurm_jobs_lose_a_node_an0/project/sweeps/slurm 0001-c19eee
