"""The PyTorch backend, with fused Triton kernels and CUDA graphs where the device has them."""
