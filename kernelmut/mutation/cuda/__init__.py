"""Find the edits that rules make in CUDA C++, in its own files and in the strings of Python files."""
