"""What PyTorch's builder of extensions does not make public."""

import functools
import inspect
import re

from torch.utils import cpp_extension


@functools.cache
def cxx_standard() -> str:
    """The flag with which this PyTorch chooses the C++ standard, such as `-std=c++17`."""
    return str(
        re.findall(r"-std=c\+\+\d+", inspect.getsource(cpp_extension._write_ninja_file_to_build_library))[0]
    )
