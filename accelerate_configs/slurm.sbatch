#!/bin/bash
# sbatch accelerate_configs/slurm.sbatch recipes/deepsdf.py --spec paper --set data=MESHES
#
# Three minutes before its time limit the job writes a checkpoint and puts itself back in the queue.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

main_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The launcher ignores the signal, which the training processes below it act on.
srun bash -c 'trap "" USR1; exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file accelerate_configs/several_nodes.yaml \
    --num_machines "$SLURM_NNODES" \
    --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$main_node" \
    "$@" &
step=$!

trap 'scancel --signal=USR1 "$SLURM_JOB_ID"; wait "$step"; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$step"
