"""The bundled substrates. Each file is read without being imported until a worker runs it."""
