description: HPLFlowNet as Gu et al. train it on FlyingThings3D
epochs: 800
max_depth: 35
datasets: {flyingthings_stride: 4}
augment:
  together: {angle: 0.1745329252, shift: 1, scale: [0.95, 1.05]}
  target: {shift: 0.3}
lr:
  kind: table
  initial: 1e-4
  table: [[110, 7e-5], [220, 4.9e-5], [260, 3.43e-5], [300, 2.401e-5], [340, 1.6807e-5], [380, 1.17649e-5],
          [420, 1e-5], [615, 7e-6], [700, 4.9e-6]]
checkpoint_every: 1 epochs
snapshot_every: 10 epochs
eval_every: 1 epochs
