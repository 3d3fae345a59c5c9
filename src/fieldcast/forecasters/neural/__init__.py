"""The forecaster and training loop that all neural networks share.

Out-of-core training groups windows into blocks of whole storage chunks, at least one and a half windows long, because a
fully random order would decode each chunk many times. Blocks enter in random order and their windows are interleaved,
so every window still occurs once per epoch. Fewer blocks are mixed on larger grids, and only two from about 100,000
values per step. A batch depends only on the seed, the step and the chunks, and each step reseeds the random generators,
so a checkpoint needs no generator state.

Checkpoints are spaced so that saving takes at most 2.5% of the time. For recovery from divergence, the weights are
copied every ten steps. A copy is accepted once the next ten steps have a mean loss of at most 4, or at most four times
the lowest so far. With validation it is used only if it beats the best validated weights. If no copy was accepted, the
fit fails.

On a GPU, the host reads the loss and the time every ten steps, and windows stay on the device if they all fit in 30% of
its free memory. Validation and prediction are never compiled. Compiling clears torch's cache of compiled graphs,
including the caller's.

In data-parallel training, gradients are weighted by each shard's observed targets, and batch normalization uses the
whole batch. With missing values, auxiliary losses use the same weights instead of their own, so they can differ from a
single-process run.

Prediction tiles overlap by three eighths: the outer eighth is only read, and the next eighth fades in. A network of
unstrided convolutions whose receptive field extends no further than that gives the same forecast as on the whole grid.
Generative models blend tiles at every denoising step. Memory is not estimated for a custom network that cannot run on
the `meta` device.
"""
