description: FS-SDF at the size of its authors' example (Ouasfi and Boukhayma 2022). It needs a GPU, and `data`.
# The supervised stage was never published. Its length here is that of the checkpoint which their code loads.
pretrain: 73 epochs
epochs: 173
freeze_encoder: true
batch_size: 8
points: 3000
queries: 50000
true_frame: true
encoder: {kind: five_level, voxels: 128}
decoder: {dims: [256, 256, 256]}
inner: {steps: 5, rates: per_parameter, lr: 1e-4, divisor: 8}
lr: 1e-4
scan: {method: original}
checkpoint_every: 1 epochs
eval_every: 1 epochs
val_batches: 15
