"""FX passes and fused CUDA kernels for mixed-precision PyTorch."""
