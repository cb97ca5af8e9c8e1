"""Kernel learning on a training sample: objectives, parameters, batches and the trainer.

`families` is the entry point. A kernel family builds `TrainableComponent`s, and a `KernelTrainer`
minimizes an objective over their parameters on batches of a `TrainingSample`.
"""
