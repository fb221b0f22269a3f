"""What a census cannot do with a problem's CUDA, as read from its source."""

import re
from pathlib import Path

from kernelmut.support.cuda_syntax import own_allocator, unguarded_in_words
from kernelmut.support.languages import CUDA_SUFFIXES, Language
from kernelmut.support.user_files import read_cuda
from kernelmut.workflows.census.plan import CensusPlan

_ONCE_IN_A_PROCESS = re.compile(
    r"\b(TORCH_LIBRARY\w*|class_|enum_|def_submodule|is_python_module\s*=\s*False)\s*[(<,)]"
)


def why_no_mutants(plan: CensusPlan) -> str | None:
    """Why a problem's CUDA mutants cannot be run, if they cannot."""
    has_cuda = any(edit and edit.language is Language.CUDA for edit in plan.edits)
    if found := has_cuda and _ONCE_IN_A_PROCESS.search(_source_of(plan)):
        return (
            f"its CUDA cannot be mutated, since it uses {found[1]}: a process can hold only one version of an"
            " extension's operators or classes. Bind plain functions instead"
        )
    return None


def remark_on(plan: CensusPlan, *, on_gpu: bool) -> str | None:
    """Why a problem's CUDA was not run, or not wholly guarded."""
    if not plan.needs_a_gpu or why_no_mutants(plan):
        return None
    if not on_gpu:
        return "its mutants were compiled and not run, since CUDA needs a GPU"
    allocator = own_allocator(_source_of(plan))
    return unguarded_in_words(allocator) if allocator else None


def _source_of(plan: CensusPlan) -> str:
    project = plan.target.project
    files = {Path(edit.file) for edit in plan.edits if edit and edit.file.endswith(CUDA_SUFFIXES)}
    return "".join([*(project.sources.values() if project else [plan.target.source]), *map(read_cuda, files)])
