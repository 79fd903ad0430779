# One process on the first GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
gpu_ids: "0"
num_machines: 1
num_processes: 1
mixed_precision: "no"
