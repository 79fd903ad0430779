description: The shallow network on generated streets
generated_pairs: 200
network: {size: shallow, init: kaiming}
points: 512
steps: 500
lr: {kind: cosine, initial: 1e-3, ramp: 20}
