# Two machines with four GPUs each, which see the same run folder. num_processes is the total.
# On each, add --machine_rank 0 or 1 and --main_process_ip with the address of machine 0.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 2
num_processes: 8
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"
