"""Find the edits that rules make in Triton and CUDA. Nothing here imports torch, triton or the target."""
