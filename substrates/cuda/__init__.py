"""The bundled CUDA substrates. Each is declared like the Triton substrate of the same name."""
