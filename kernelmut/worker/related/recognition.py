"""Recognise the roles of a call's integer tensors, from their values, shapes and names.

Integer tensors often depend on each other in ways that one example cannot show. So roles are given only if
every such tensor has one, and only in combinations that are known to be independent. Otherwise the caller
must keep the values that it was given.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from kernelmut.worker.low_bit import is_code
from kernelmut.worker.related.drawing import Relation
from kernelmut.worker.related.names import NAMES, NULL_SLOT, PAGE_SIZE, is_named
from kernelmut.worker.related.roles import (
    DERIVATIONS,
    PACKED,
    SEGMENTS,
    Arguments,
    Derived,
    Extent,
    Role,
    Roles,
    segments_of,
)

_INDEX_TYPES = (torch.int16, torch.int32, torch.int64)
_LEAST_TELLING = 6
"""With fewer entries, integers may be sorted or form a permutation by chance."""
_ALIGNMENT = 16
"""If all segments are multiples of this, the kernel may rely on that."""
_TABLES = ("page table", "token table")


def may_point(x: object) -> bool:
    """Whether an argument is a tensor of integers that may be offsets, lengths or indices."""
    return isinstance(x, torch.Tensor) and x.dtype in _INDEX_TYPES and x.numel() > 0


def recognise(
    arguments: Arguments,
    *,
    constant: Collection[str] = (),
    free: Collection[str] = (),
    writes: bool = False,
    intact: Collection[str] = (),
    indexed: Mapping[str, Sequence[Extent]] | None = None,
) -> Roles:
    """The role of each integer tensor in a call, or nothing if any is in doubt.

    `constant` names arguments that the caller cannot replace, such as weights and a constructor's sizes. They
    may only give sizes. `free` names integer tensors that are known to be independent of all else, such as
    packed weights, and so need no role. `writes` says whether the call writes to an argument, and `intact`
    names the tensors that it is known not to write to. `indexed` has the sizes that the reference was seen to
    index with a tensor, which then needs no telling name.
    """
    written = {name for name in arguments if writes and name not in intact}
    return _Call(arguments, constant, free, written, indexed or {}).roles()


def _drawn_as(kind: str) -> str:
    return "counts" if kind in ("starts", "ends") else kind


def _rises(x: torch.Tensor) -> bool:
    return x.dim() == 1 and len(x) > 1 and bool(x.diff().min() >= 0)


class _Call:
    def __init__(
        self,
        arguments: Arguments,
        constant: Collection[str],
        free: Collection[str],
        written: set[str],
        indexed: Mapping[str, Sequence[Extent]],
    ) -> None:
        self._arguments, self._free, self._written, self._indexed = arguments, free, written, indexed
        self._tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        self._numbers = {name: x for name, x in arguments.items() if type(x) is int}
        self._replaceable = [name for name in arguments if name not in constant]
        self._integers = {
            name: x.to("cpu", torch.int64)
            for name, x in self._tensors.items()
            if may_point(x) and name not in constant
        }
        self._found: dict[str, Role | Derived] = {}

    def roles(self) -> Roles:
        packed = (self._page_list, self._offsets, self._counts, self._starts, self._ends)
        tables = (self._token_table, self._requests, self._page_table)
        for find in (*packed, *tables, self._lengths, self._indices):
            # Shorter segments come first, since keys are drawn to cover their queries.
            for name, x in sorted(self._integers.items(), key=lambda each: int(each[1].max())):
                if name not in self._found and (role := find(name, x)):
                    self._found[name] = role
                    self._derive_from(name, role)
        is_explained = all(name in self._found or name in self._free for name in self._integers)
        if not (is_explained and self._are_independent()) or self._has_a_mask():
            return {}
        return self._paired(self._with_shapes())

    def _kinds(self, *kinds: str) -> dict[str, Role]:
        return {name: r for name, r in self._found.items() if isinstance(r, Role) and r.kind in kinds}

    def _axes(self) -> Iterator[tuple[str, int, int]]:
        """The name, axis and size of each axis of the tensors whose sizes the caller decides."""
        for name, x in self._tensors.items():
            if name not in self._integers or (name in self._free and name not in self._found):
                yield from ((name, axis, size) for axis, size in enumerate(x.shape))

    def _equal_to(self, size: int, step: int = 0) -> tuple[Extent, ...]:
        """The axes and numbers of this size."""
        axes = (Extent(((name, axis),), step) for name, axis, own in self._axes() if own == size)
        numbers = (
            Extent(((name, None),), step)
            for name, own in self._numbers.items()
            if own == size and "max" not in name.lower()
        )
        return (*axes, *numbers)

    def _counting_tokens(self, size: int) -> tuple[Extent, ...]:
        """The axes and numbers of this size, without a head's width that equals it by chance."""
        shapes = {name: x.shape for name, x in self._tensors.items()}
        # A shape such as (size, heads, size). In (heads, size, size), both axes count tokens.
        with_heads = {
            name
            for name, shape in shapes.items()
            if size in shape[:-2] and shape[-2] != size and shape[-1] == size
        }
        if not with_heads:
            return self._equal_to(size)

        def is_head_width(name: str, axis: int | None) -> bool:
            if axis is None:
                return bool(re.search("dim|head", name.lower()))
            return axis == len(shapes[name]) - 1 and (name in with_heads or axis > 2)

        return tuple(each for each in self._equal_to(size) if not is_head_width(*each.factors[0]))

    def _segments(self, name: str, role: Role) -> torch.Tensor:
        return segments_of(self._integers[name], role.kind, role.relation.bound)

    def _vectors(self, like: torch.Tensor) -> list[torch.Tensor]:
        """The other integer tensors of this shape."""
        return [x for x in self._integers.values() if x is not like and x.shape == like.shape]

    def _lengths_behind(self, starts: torch.Tensor) -> torch.Tensor | None:
        """The lengths that give these starts: another argument, or the difference of two."""
        given = self._vectors(starts)
        candidates = [*given, *(a - b for a, b in itertools.permutations(given, 2))]
        return next((x for x in candidates if x.min() >= 0 and starts.equal(DERIVATIONS["starts"](x))), None)

    def _offsets(self, name: str, x: torch.Tensor) -> Role | None:
        if not _rises(x) or x[0] != 0 or self._lengths_behind(x) is not None:
            return None
        is_telling = len(x) > 2 and x.diff().max() > 1 and not self._has_another_name(name)
        return self._packed("offsets", x) if is_telling or is_named(name, "offsets") else None

    def _has_another_name(self, name: str) -> bool:
        return any(is_named(name, kind) for kind in NAMES if kind not in SEGMENTS)

    def _counts(self, name: str, x: torch.Tensor) -> Role | None:
        is_candidate = x.dim() == 1 and len(x) > 1 and x.min() >= 0 and is_named(name, "counts")
        if not is_candidate or self._is_a_prefix(x):
            return None
        # Beside a table, lengths divide an axis only if the call also says where each segment starts.
        has_table = any(is_named(other, kind) for other in self._integers for kind in _TABLES)
        has_starts = any(DERIVATIONS["starts"](x).equal(other) for other in self._vectors(x))
        return self._packed("counts", x) if has_starts or not has_table else None

    def _starts(self, name: str, x: torch.Tensor) -> Role | None:
        if not (_rises(x) and x[0] == 0 and is_named(name, "starts")):
            return None
        if (lengths := self._lengths_behind(x)) is not None:
            is_given = any(map(lengths.equal, self._vectors(x)))
            return None if is_given else self._packed("starts", x, int(lengths.sum()))
        totals = {size for _, axis, size in self._axes() if not axis and size > x[-1]}
        is_sure = len(totals) == len(self._integers) == 1 and (x % _ALIGNMENT).any()
        return self._packed("starts", x, totals.pop()) if is_sure else None

    def _ends(self, name: str, x: torch.Tensor) -> Role | None:
        is_sure = _rises(x) and x[0] > 0 and is_named(name, "ends") and (x % _ALIGNMENT).any()
        return self._packed("ends", x) if is_sure else None

    def _packed(self, domain: str, x: torch.Tensor, total: int = 0) -> Role | None:
        total = int(segments_of(x, domain, total).sum())
        lists = (name for name in self._kinds("page list") if len(self._integers[name]) == total)
        over = (*self._counting_tokens(total), *(Extent(((name, 0),)) for name in lists))
        if not any(axis is not None for each in over for _, axis in each.factors):
            return None
        return self._of_segments(domain, x, over)

    def _of_segments(self, domain: str, x: torch.Tensor, over: tuple[Extent, ...]) -> Role:
        bound = min(each.at(self._arguments) for each in over)
        segments = segments_of(x, domain, bound)
        limits = (
            limit
            for name, limit in self._numbers.items()
            if not self._is_longest(name, segments)
            and (limit == segments.max() or ("max" in name.lower() and limit > segments.max()))
        )
        if domain in PACKED and bool((segments == 1).all()):
            # This is a decoding step, whose kernel may take no longer segment.
            return Role(domain, Relation(_drawn_as(domain), bound, least=1), over, (), 1)
        relation = Relation(_drawn_as(domain), bound, least=min(1, int(segments.min())))
        return Role(domain, relation, over, (), min(limits, default=None))

    def _is_longest(self, name: str, segments: torch.Tensor) -> bool:
        is_maximum = name in self._replaceable and "max" in name.lower()
        return is_maximum and self._numbers[name] == int(segments.max())

    def _is_a_prefix(self, x: torch.Tensor) -> bool:
        """Whether these lengths and the packed segments add up to another argument, as a prefix does."""
        packed = (self._segments(name, role) for name, role in self._kinds(*PACKED).items())
        return any(len(new) == len(x) and any(map((x + new).equal, self._vectors(x))) for new in packed)

    def _lengths(self, name: str, x: torch.Tensor) -> Role | None:
        if x.dim() != 1 or x.min() < 0 or not is_named(name, "lengths") or self._is_a_prefix(x):
            return None
        totals = (number for key, number in self._numbers.items() if re.search("total|num_tok", key.lower()))
        if self._kinds("page list") or int(x.sum()) in totals:
            return None
        if tables := self._kinds("token table"):
            over = [Extent(((table, 1),)) for table in tables]
        elif tables := self._kinds("page table"):
            # A sequence's capacity is the table's width times the page size, which is some axis of the cache.
            table, role = next(iter(tables.items()))
            caches = {each.factors[0][0] for each in role.over}
            page = self._page_size(role.over)
            inner = ((n, at) for n, at, size in self._axes() if n in caches and at and page in (None, size))
            over = [Extent(((table, 1), axis)) for axis in inner]
        else:
            padded = {n for n, axis, size in self._axes() if size == len(x) and axis < 2}
            axes = ((n, axis) for n, axis, size in self._axes() if n in padded and (axis or size != len(x)))
            over = [Extent((axis,)) for axis in axes]
        longest = int(x.max())
        over = [each for each in over if each.at(self._arguments) >= longest]
        if self._writes_to([each for role in tables.values() for each in role.over]):
            # The call may append to each sequence, so keep the room that the example has.
            over = [each._replace(step=longest - each.at(self._arguments)) for each in over]
        return self._of_segments("lengths", x, tuple(over)) if over else None

    def _writes_to(self, pools: Sequence[Extent]) -> bool:
        """Whether the call may write to these caches, or with none to any argument."""
        return any(each.factors[0][0] in self._written for each in pools) if pools else bool(self._written)

    def _page_size(self, pools: Sequence[Extent]) -> int | None:
        """The page size, if an argument names it and each cache has it right after its axis of pages."""
        sizes = {
            self._tensors[name].shape[(axis or 0) + 1] for (name, axis), *_ in (e.factors for e in pools)
        }
        named = (size for name, size in self._numbers.items() if PAGE_SIZE.search(name))
        return next((size for size in named if sizes == {size}), None)

    def _page_list(self, name: str, x: torch.Tensor) -> Role | None:
        """The pages of all sequences in a row, which offsets divide as in a CSR matrix."""
        offsets = (other for key, other in self._integers.items() if is_named(key, "offsets"))
        is_divided = any(_rises(other) and other[0] == 0 and other[-1] == x.numel() for other in offsets)
        is_list = x.dim() == 1 and is_divided and is_named(name, "page list")
        return self._into_pool("page list", x) if is_list else None

    def _token_table(self, name: str, x: torch.Tensor) -> Role | None:
        """For each request, the row of the cache that holds each of its tokens."""
        return self._into_pool("token table", x) if x.dim() == 2 and is_named(name, "token table") else None

    def _into_pool(self, kind: str, x: torch.Tensor) -> Role | None:
        """Indices into the first axis of a cache, which is among the tensors that are long enough."""
        pools = [(n, 0) for n, axis, size in self._axes() if axis == 0 and size > x.max()]
        over = tuple(Extent((axis,)) for axis in pools if self._tensors[axis[0]].dim() > 1)
        # With a page size, the kernel may rely on the tokens of a page being neighbours.
        has_pages = any("page" in name.lower() and size > 1 for name, size in self._numbers.items())
        return None if has_pages or x.min() < 0 else self._pages(kind, x, over)

    def _requests(self, name: str, x: torch.Tensor) -> Role | None:
        """The row of the token table that each sequence uses."""
        table = next(iter(self._kinds("token table")), None)
        if not (table and x.dim() == 1 and len(x.unique()) == len(x)):
            return None
        if not (is_named(name, "requests") or Extent(((table, 0),)) in self._indexed.get(name, ())):
            return None
        relation = Relation("index", len(self._integers[table]), distinct="all")
        is_inside = x.min() >= 0 and x.max() < relation.bound
        return Role("requests", relation, (Extent(((table, 0),)),), ()) if is_inside else None

    def _page_table(self, name: str, x: torch.Tensor) -> Role | None:
        is_sure = is_named(name, "page table")
        if x.dim() < 2 or x.shape[2:] not in ((), (1,)) or x.min() < -1:
            return None
        # One parameter may take tokens or pages. A row of tokens cannot be shorter than its sequence.
        lengths = (other for key, other in self._integers.items() if is_named(key, "lengths"))
        if not (is_sure or (is_named(name, "token table") and any(e.max() > x.shape[1] for e in lengths))):
            return None
        packed = {e.factors[0][0] for role in self._kinds(*PACKED).values() for e in role.over}
        # A cache's pages lie along its first axis, or its second if the first stacks keys and values.
        caches = {
            other: axis
            for other, axis, size in reversed(list(self._axes()))
            if axis < 2 and self._tensors[other].dim() > axis + 2 and size > x.max() and other not in packed
        }
        likely = [other for other in caches if len(self._tensors[other]) != len(x)] or caches
        over = tuple(Extent(((other, caches[other]),)) for other in likely)
        return self._pages("page table", x, over) if is_sure or self._page_size(over) else None

    def _pages(self, kind: str, x: torch.Tensor, over: tuple[Extent, ...]) -> Role | None:
        if not over:
            return None
        bound = min(each.at(self._arguments) for each in over)
        # Sequences that are only read may share pages, as they do with a cached prefix.
        distinct = "all" if self._writes_to(over) or len(x.unique()) == x.numel() else None
        is_possible = not distinct or x.numel() <= bound
        return Role(kind, Relation("index", bound, distinct=distinct), over, ()) if is_possible else None

    def _indices(self, name: str, x: torch.Tensor) -> Role | None:
        nulls = (key for key, number in self._numbers.items() if number == 0 and NULL_SLOT.search(key))
        null = next(nulls, None) if is_named(name, "slots") else None
        least = int(bool(null))
        padding, used = x[x < least].unique(), x[x >= least]
        if name in self._free or len(padding) > 1 or not (len(used) and x.dim()):
            return None
        sentinel, needed = int(padding[0]) if len(padding) else None, int(used.max()) + 1
        is_distinct = len(used.unique()) == len(used)
        singles = [Extent(((other, axis),)) for other, axis, size in self._axes() if size >= needed]
        most: int | None = needed
        caches = self._caches(needed) if is_named(name, "slots") else []
        if is_distinct and (over := caches or self._indexed_data(name)):
            kind, distinct, most = "slots", "all", None
        elif null:
            return None
        elif self._is_permutation(name, x):
            return Role("permutation", Relation("index", needed, distinct="row"), self._equal_to(needed), ())
        elif x.dim() == 2 and is_named(name, "routing") and x.sort().values.diff().all() and sentinel is None:
            kind, distinct, over = "routing", "row", self._experts(singles, x)
        elif is_named(name, "labels") and x.min() != x.max():
            kind, distinct, over = "labels", None, singles
        else:
            return None
        bound = min([*(each.at(self._arguments) for each in over), *([most] if most else [])])
        is_sorted = x.shape[-1] > 1 and x.numel() >= _LEAST_TELLING and bool(x.diff().min() >= 0)
        relation = Relation("index", bound, least, distinct, sentinel, is_sorted and kind != "slots")
        return Role(kind, relation, tuple(over), (), most, null=null)

    def _experts(self, singles: list[Extent], x: torch.Tensor) -> list[Extent]:
        """The axes that may count experts: not the tokens', unless the values reach exactly that size."""
        return [
            each for each in singles if (size := each.at(self._arguments)) != len(x) or size == x.max() + 1
        ]

    def _caches(self, needed: int) -> list[Extent]:
        """The sizes that slots may index: the leading axis of a cache, or that times its page size."""
        named = {name: x for name, x in self._tensors.items() if re.search("cache|state|buffer|pool", name)}
        over = []
        for name, x in named.items():
            if name not in self._integers and x.dim() and x.dtype != torch.bool:
                paged = [Extent(((name, 0), (name, axis))) for axis in range(1, x.dim())]
                over += [Extent(((name, 0),))] if len(x) >= needed else paged
        return [each for each in over if each.at(self._arguments) >= needed]

    def _indexed_data(self, name: str) -> list[Extent]:
        """The sizes that the reference indexes with a tensor, unless one is another integer tensor's."""
        over = list(self._indexed.get(name, ()))
        data = {owner for owner, _, _ in self._axes()}
        return over if all(each.factors[0][0] in data for each in over) else []

    def _is_permutation(self, name: str, x: torch.Tensor) -> bool:
        rising = torch.arange(x.shape[-1], device="cpu")
        is_telling = len(rising) >= _LEAST_TELLING and bool((x != rising).any())
        has_each_once = bool((x.sort().values == rising).all())
        return has_each_once and (is_telling or is_named(name, "permutation"))

    def _derive_from(self, source: str, role: Role) -> None:
        """Record the arguments that copy this tensor, or are computed from its segments."""
        own = self._integers[source]
        copies = (name for name, x in self._integers.items() if self._is_open(name) and x.equal(own))
        self._found |= dict.fromkeys(list(copies), Derived(source, "same"))
        if role.kind not in SEGMENTS:
            return
        segments = self._segments(source, role)
        derived = {how: derive(segments) for how, derive in DERIVATIONS.items()}
        for other, packed in self._kinds(*PACKED).items():
            if other != source and len(new := self._segments(other, packed)) == len(segments):
                derived["prefix"] = segments - new
        for name, x in self._integers.items():
            for how, expected in derived.items():
                if self._is_open(name) and x.equal(expected) and x.min() >= 0:
                    self._found[name] = Derived(source, how)
        for name in (name for name in self._numbers if self._is_longest(name, segments)):
            if name in self._found:
                # It is the longest segment of two tensors, so it stays, and limits both.
                self._limit_by(name, source)
            else:
                self._found[name] = Derived(source, "longest")

    def _is_open(self, name: str) -> bool:
        """Whether a tensor may yet be derived. Requests 0, 1, 2 may equal starts by chance."""
        return name not in self._found and not is_named(name, "requests")

    def _limit_by(self, number: str, source: str) -> None:
        for name in (self._found.pop(number)[0], source):
            role = self._found[str(name)]
            assert isinstance(role, Role)
            self._found[str(name)] = role._replace(most=self._numbers[number])

    def _are_independent(self) -> bool:
        """Whether the roles form a combination whose members can be drawn one after another."""
        counts = {len(self._segments(name, role)) for name, role in self._kinds(*SEGMENTS).items()}
        others = self._kinds(*_TABLES, "page list", "slots", "permutation", "routing")
        if len(self._kinds(*SEGMENTS)) > 2 or len(counts) > 1 or len(others) > 1:
            return False
        if self._kinds("page table") and counts and not self._kinds("lengths"):
            # Nothing would keep a segment within its pages.
            return False
        for name, role in (self._kinds("requests") or others).items():
            has_rows = role.kind in (*_TABLES, "requests", "slots") and counts == {len(self._integers[name])}
            if counts and not (has_rows or role.kind == "page list"):
                return False
        return True

    def _has_a_mask(self) -> bool:
        """Whether another tensor may repeat what lengths or offsets say, as a padding mask does."""
        if not self._kinds(*SEGMENTS):
            return False
        # Whether a sequence has an initial state says nothing of its length.
        others = (
            x for name, x in self._tensors.items() if name in self._replaceable and "has_init" not in name
        )
        return any(
            x.dtype == torch.bool
            or (x.is_floating_point() and not is_code(x.dtype) and bool(x.isneginf().any()))
            for x in others
        )

    def _with_shapes(self) -> dict[str, Role | Derived]:
        """The roles, with the sizes that each one's axes must equal."""
        found = dict(self._found)
        per_sequence = (
            *SEGMENTS,
            "page table",
            "slots",
            "requests" if self._kinds("requests") else "token table",
        )
        first = next(
            (name for name, role in self._kinds(*per_sequence).items() if role.kind != "slots"), None
        )
        widths = [self._integers[name].shape[1] for name in self._kinds("token table")]
        for name, role in self._kinds(*NAMES).items():
            shape = self._integers[name].shape
            follows = [self._equal_to(size) for size in shape]
            if role.kind == "offsets":
                follows[0] = self._equal_to(shape[0] - 1, step=1)
            if role.kind == "slots":
                # The last axis of a cache can equal the number of slots only by chance.
                ranks = {cache: self._tensors[cache].dim() for e in role.over for cache, _ in e.factors}
                widths_of_caches = {(cache, rank - 1) for cache, rank in ranks.items() if rank > 2}
                counts = self._counting_tokens(shape[0])
                follows[0] = tuple(each for each in counts if each.factors[0] not in widths_of_caches)
            if role.kind in PACKED and role.most != 1:
                role = role._replace(most=min([*widths, *filter(None, [role.most])], default=None))
                # An axis of the packed data can equal the number of segments only by chance.
                packed = {each.factors[0][0] for each in role.over}
                follows[0] = tuple(each for each in follows[0] if each.factors[0][0] not in packed)
            if role.kind in _TABLES:
                follows[1:] = [()] * (len(shape) - 1)
            if first and name != first and role.kind in per_sequence:
                step = (role.kind == "offsets") - (self._found[first][0] == "offsets")
                follows[0] = (*follows[0], Extent(((first, 0),), step))
            found[name] = role._replace(follows=tuple(follows))
        return found

    def _paired(self, found: dict[str, Role | Derived]) -> Roles:
        """The roles, with the order between two tensors of segments that the example has."""
        pair = {
            name: role for name, role in found.items() if isinstance(role, Role) and role.kind in SEGMENTS
        }
        if len(pair) < 2:
            return found
        (first, _), (second, later) = pair.items()
        a, b = (self._segments(name, role) for name, role in pair.items())
        if (a >= b).all() or (self._kinds("page list") and (a > b).any()):
            return {}
        leaves_room = later.kind == "lengths" and bool((a + b).max() <= later.relation.bound)
        found[second] = later._replace(beside=first, covers=bool((b >= a).all()), leaves_room=leaves_room)
        return found
