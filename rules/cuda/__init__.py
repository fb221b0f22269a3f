"""The bundled rules for CUDA C++, one file per family or theme."""
