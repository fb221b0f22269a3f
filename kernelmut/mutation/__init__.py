"""Find the edits that rules make in Triton source. Nothing here imports torch, triton or the target."""
