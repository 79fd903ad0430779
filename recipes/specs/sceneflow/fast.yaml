description: The shallow network after ICP, for a laptop
rigid_first: true
network:
  size: shallow
  levels: [[2, 1, -1, -1], [1, 1, -1, -1], [0.5, 1, 1, 1], [0.25, 1, 1, 1], [0.125, 1, 1, 1]]
points: 2048
steps: 2000
augment:
  together: {angle: 0.17, shift: 0.5, scale: [0.95, 1.05]}
lr: {kind: cosine, initial: 7e-4, ramp: 20}
eval_every: 500
