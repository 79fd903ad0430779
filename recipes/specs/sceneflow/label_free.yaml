description: Flow without labels or a checkpoint
method: label_free
points: null
