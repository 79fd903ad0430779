# One process for each GPU of this machine. Add --num_processes N for another count.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 4
mixed_precision: "no"
