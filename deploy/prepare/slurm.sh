#!/bin/bash
#SBATCH --job-name=batchwire-prepare
#SBATCH --array=0-15
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
#SBATCH --requeue
#
# Prepares a dataset in as many parts as the array has tasks. The arguments are those of
# `batchwire-server prepare`, and --state must be on a file system that all nodes share:
#
#     sbatch --array=0-63 slurm.sh /scratch/laion --state /scratch/batchwire --state-size 400G
set -eu
part=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))
parts=$((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1))
exec batchwire-server prepare "$@" --part "$part/$parts"
