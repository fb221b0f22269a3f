"""What the name of a parameter suggests about the values that it holds."""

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
_POSITIVE = re.compile(r"scale|(^|_)(dt|sf|s)(_|$)|delta|beta|decay|var|std|prob|temp|max|sq", re.I)


def is_positive_by_name(name: str) -> bool:
    """Whether a kernel may rely on a float tensor of this name being positive, if the user's own is."""
    return bool(_POSITIVE.search(name))


def is_named(name: str, kind: str) -> bool:
    """Whether a name suggests this role. Of a member, as in `meta.cu_seqlens`, the last name counts."""
    return bool(re.search(NAMES[kind], (re.findall(r"[a-z_]\w*", name.lower()) or [""])[-1]))
