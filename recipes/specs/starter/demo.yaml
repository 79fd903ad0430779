description: The signed distance of a torus, learnt in seconds.
steps: 1000
batch_size: 512
eval_every: 250
