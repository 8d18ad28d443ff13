"""What joins the stages to AOTAutograd: tracing, saved tensors, guards, `fuse` and CUDA graph replay."""
