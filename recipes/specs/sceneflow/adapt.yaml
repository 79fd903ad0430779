description: Adapts a network from `simulated` to your unlabelled sweeps
loss: solver
simulated: {streets: 200, held_out: 1, per_pair: 1}
network: {kind: pillars}
rigid_first: true
points: null
val_share: 0
steps: 2000
augment:
  together: {angle: 3.1416, shift: 1, scale: [0.9, 1.1]}
lr: {kind: cosine, initial: 1.5e-3, ramp: 20}
checkpoint_every: 500
