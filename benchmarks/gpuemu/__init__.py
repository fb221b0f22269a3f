"""The gpuemu corpus under kernelmut's oracle, and under gpuemu's own seven strategies."""
