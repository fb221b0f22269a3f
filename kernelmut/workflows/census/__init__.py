"""The census: plan every cell of a matrix, and measure the ones that it lacks."""
