# Two processes that share the CPU cores. Accelerate's MULTI_CPU needs MPI and otherwise starts only one,
# so this uses its multi-GPU launcher. On a machine with GPUs, hide them with CUDA_VISIBLE_DEVICES="".
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
