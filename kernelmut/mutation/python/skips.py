"""Read `# kernelmut: skip` comments."""

import io
import re
import tokenize

_SKIP = re.compile(r"#\s*kernelmut:\s*skip\b", re.IGNORECASE)


def skipped_lines(source: str) -> frozenset[int]:
    """The lines that carry the comment. A statement wrapped over several lines counts as one line."""
    if not _SKIP.search(source):
        return frozenset()
    skipped: set[int] = set()
    first_line: int | None = None
    marked = False
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            marked |= first_line is not None and bool(_SKIP.search(token.string))
        elif token.type == tokenize.NEWLINE:
            if marked and first_line is not None:
                skipped.update(range(first_line, token.start[0] + 1))
            first_line, marked = None, False
        elif first_line is None and token.type not in (tokenize.NL, tokenize.INDENT, tokenize.DEDENT):
            first_line = token.start[0]
    return frozenset(skipped)
