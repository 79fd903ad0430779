description: A small HPLFlowNet on generated streets
generated_pairs: 200
has_ground: false
rigid_first: true
network:
  size: shallow
  width: 0.25
  levels: [[2, 1, -1, -1], [1.5, 1, -1, -1], [1, 1, 1, 1], [0.6, 1, 1, 1], [0.35, 1, 1, 1]]
  init: kaiming
  start_as_difference: true
moving_weight: 0.6
points: 1024
steps: 500
augment:
  together: {angle: 0.2}
lr: {kind: cosine, initial: 7e-4, ramp: 20}
eval_every: 250
