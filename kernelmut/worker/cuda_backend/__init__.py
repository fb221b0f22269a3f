"""Build and run the CUDA extensions that code asks PyTorch's `load_inline` or `load` for.

nvcc takes a minute on PyTorch's headers, so an extension is *split* where that is possible. g++ compiles the
host code against precompiled headers, with a stub in place of each kernel. NVRTC compiles the device code
alone, in a tenth of a second. Each stub asks Python which binary to launch, so all mutants of an extension
share one host build. Whatever cannot be split gets a *full build* by nvcc, with PyTorch's flags. A compile
error counts only if a full build gives it, unless the code is a mutant of an extension that did split.
"""
