description: The shallow network on generated streets
generated_pairs: 200
has_ground: false
network:
  size: shallow
  levels: [[1, 1, -1, -1], [0.5, 1, -1, -1], [0.25, 1, 1, 1], [0.125, 1, 1, 1], [0.0625, 1, 1, 1]]
points: 1024
steps: 600
lr: {kind: cosine, initial: 7e-4, ramp: 20}
eval_every: 200
