description: A small HPLFlowNet after ICP, for a laptop
rigid_first: true
network:
  size: shallow
  width: 0.25
  levels: [[2, 1, -1, -1], [1.5, 1, -1, -1], [1, 1, 1, 1], [0.6, 1, 1, 1], [0.35, 1, 1, 1]]
  init: kaiming
  start_as_difference: true
moving_weight: 0.6
points: 2048
steps: 1200
augment:
  together: {angle: 3.1416, shift: 0.5, scale: [0.95, 1.05]}
lr: {kind: cosine, initial: 5e-4, ramp: 20}
eval_every: 400
