"""The source of a failure's script: its calls first, then the reference, the helpers and any data."""

import ast
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelmut.output.tests.helper_source import helpers, module_text, names_in, used_by
from kernelmut.output.tests.pytest_cases import GeneratedTest
from kernelmut.output.tests.pytest_imports import path_lines, roots_to_add
from kernelmut.output.tests.pytest_statements import comment, statements_of
from kernelmut.output.tests.pytest_values import FileNames
from kernelmut.support import syntax
from kernelmut.support.python_text import WIDTH

MARK = "# Written by kernelmut, which may overwrite it. It runs without kernelmut.\n"
PASSED = "OK: the bug did not show."
_ENDING = f'''if __name__ == "__main__":
    interpret_without_a_gpu()
    main()
    print("{PASSED}")'''


class Script(NamedTuple):
    """What a script holds."""

    header: Sequence[str]
    """The paragraphs of its top comment."""
    case: GeneratedTest
    reference: Sequence[ast.stmt]
    """The statements of a reference that it does not import."""
    compares: bool
    """Whether it compares results. Otherwise the candidate only has to return."""
    ieee: bool
    """Whether `tl.dot` must not use TF32."""

    def text(self, folder: Path) -> str:
        """The source, for a file in `folder`."""
        is_used = self.compares or self.case.reference_module
        reference = [each for each in self.reference if is_used or self.case.function.is_inlined]
        names = FileNames(
            [self.case], {"main", *helpers(), *(n for each in reference for n in syntax.bound_names(each))}
        )
        statements = statements_of(self.case, names, compares=self.compares)
        settings = ['os.environ["TRITON_F32_DEFAULT"] = "ieee"'] * self.ieee
        settings += ["torch.backends.cudnn.allow_tf32 = False"] * bool(self.case.reference_module)
        settings += path_lines(roots_to_add(names.functions, folder.resolve()), folder)
        opening = [*(f"    {line}" for line in settings), *names.imports(4), *names.draws(4)]
        main = "\n".join(["def main() -> None:", *opening, *[""] * bool(opening), *statements])
        imports = [ast.unparse(each) for each in reference if isinstance(each, ast.Import | ast.ImportFrom)]
        own = [ast.unparse(each) for each in reference if not isinstance(each, ast.Import | ast.ImportFrom)]
        shared = list(used_by(names_in(main) | names_in(_ENDING), helpers()).values())
        shared[0] = f"# The rest is plumbing, which makes the input and the calls repeatable.\n{shared[0]}"
        data = [
            f'{name} = """\n' + "\n".join(textwrap.wrap(text, WIDTH)) + '\n"""'
            for name, text in names.data.items()
        ]
        source = module_text([main, *own, *shared, *data, _ENDING])
        lacking = "".join(f"\n{line}" for line in imports if f"\n{line}\n" not in f"\n{source}")
        source = source.replace("\n\n\n", re.sub(r"\n.*__future__.*", "", lacking) + "\n\n\n", 1)
        future = "from __future__ import annotations\n\n" * ("__future__" in lacking)
        top = "".join(f"{line}\n" for paragraph in self.header for line in ["#", *comment(paragraph)])
        return f"{MARK}{top}\n{future}{source}"
