#!/bin/bash
# sbatch accelerate_configs/slurm.sbatch recipes/deepsdf.py --spec paper --set data=MESHES
#
# Three minutes before its time limit the job writes a checkpoint and puts itself back in the queue.
# After scancel, a checkpoint must be written within the cluster's KillWait, which is 30 s by default.
# The job starts a process for each GPU. Without the line that asks for GPUs, it starts one on each node.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

main_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
main_address=$(scontrol show node "$main_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
per_node=$((${SLURM_GPUS_ON_NODE:-0} > 0 ? SLURM_GPUS_ON_NODE : 1))
# Seconds that a launcher gives its processes to save, before it kills them.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120}

# The last task of an array has the array's own id, with which a signal would reach every task.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# Slurm signals only the launchers. They pass SIGTERM on to the training processes, and would die of SIGUSR1.
trap 'out_of_time=1; scancel --signal=TERM "$job"' USR1
# After scancel this script must outlive the checkpoint, as its end is the end of the job.
trap 'cancelled=1' TERM

set -m # Keeps srun out of this script's process group: it answers SIGTERM by killing its tasks.
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file accelerate_configs/several_nodes.yaml \
    --num_machines "$SLURM_NNODES" \
    --num_processes $((SLURM_NNODES * per_node)) \
    --main_process_ip "${main_address:-$main_node}" \
    --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
    "$@" &
step=$!
set +m

while kill -0 "$step" 2>/dev/null; do wait "$step"; done # A signal ends `wait` early.
wait "$step"
status=$?

if [[ $status != 0 && $out_of_time && ! $cancelled ]]; then
    scontrol requeue "$job"
fi
exit "$status"
