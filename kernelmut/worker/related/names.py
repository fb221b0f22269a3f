"""What the name of a parameter suggests about the integers that it holds."""

import re

NAMES = {
    "offsets": r"(^|_)cu(m|_|$)|offs|indptr|start_?loc|(row|seq)_?ptr|bounds",
    "counts": r"len|size|count|split|_per_",
    "starts": r"start",
    "ends": r"(^|_)(cu(m|_|$)|ends?(_|$))|offs",
    "lengths": r"^(?!cu(m|_)).*(len(s|gths?)?(_|$)|seqused)",
    "page table": r"(block|page)_?(tables?|ids|idx|indices|offsets)|^tables?$",
    "page list": r"(kv|page|block)_?(indices|idx|ids)",
    "token table": r"req\w*_to_tokens?|b_loc$",
    "requests": r"req\w*_(idx|ind|ids)",
    "slots": r"slot|(cache|kv|state|dest)_?(loc|ind|idx|ids)",
    "permutation": r"perm|order",
    "routing": r"top_?k|expert|rout",
    "labels": r"label|target|(input|token)_?ids",
}
"""A pattern for the names of each kind of role."""
PAGE_SIZE = re.compile(r"(page|block)_?size$", re.IGNORECASE)
NULL_SLOT = re.compile(r"(null|pad)_?(block|slot|page)", re.IGNORECASE)


def is_named(name: str, kind: str) -> bool:
    """Whether a name suggests this role. Of a member, as in `meta.cu_seqlens`, the last name counts."""
    return bool(re.search(NAMES[kind], (re.findall(r"[a-z_]\w*", name.lower()) or [""])[-1]))
