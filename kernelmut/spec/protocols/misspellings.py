"""Refuse a protocol that misspells a substrate or a dimension, since the key would silently do nothing."""

import difflib
from collections.abc import Collection
from typing import Any

from kernelmut.spec.protocols.cases import SIZE_ROLES
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.protocols.protocol_file import FILE_SHAPE, named_files
from kernelmut.spec.targets.lowered_model import MODEL_SUBSTRATE
from kernelmut.spec.targets.target import bundled_targets
from kernelmut.support.toml_document import Place, TomlDocument

_NEAR = 0.75


def refuse_misspelt_names(
    protocol: Protocol, substrates: Collection[str], dims: Collection[str] | None
) -> None:
    """Raise if a protocol's file has a name that looks like a typo of a known substrate or dimension.

    Other unknown names are accepted, since a file may cover kernels that are not in this run. `dims` is None
    if the dimensions are not known yet.
    """
    if protocol.path is None or protocol.path in named_files().values():
        return
    document = TomlDocument(protocol.path)
    bundled = bundled_targets()
    by_problem = {target.id.casefold(): target.substrate.name for target in bundled}
    bundled_substrates = set(by_problem.values())
    bundled_dims = {name for target in bundled for name in target.substrate.dims}
    knows_dims = dims is not None or bundled_substrates.issuperset({*substrates} - {MODEL_SUBSTRATE})

    def check(name: str, in_play: Collection[str], others: Collection[str], place: Place) -> None:
        meant = by_problem.get(name.casefold(), name.casefold())
        # Most kernel names, such as `my_attention`, resemble some bundled name without being typos. So a
        # bundled name is suggested only if its length is within one character.
        known = {*in_play, *(other for other in others if abs(len(other) - len(meant)) <= 1)}
        nearest = difflib.get_close_matches(meant, known, 1, _NEAR)
        if nearest and name not in known:
            document.refuse(place, f"nothing is called '{name}'; did you mean '{nearest[0]}'?")

    def check_all(table: dict[str, Any], place: Place) -> None:
        for name in table.get("substrates", ()):
            check(
                name.casefold(), [*map(str.casefold, substrates)], bundled_substrates, (*place, "substrates")
            )
        for name in table.get("sizes", ()) if knows_dims else ():
            check(name, [*(dims or ()), *SIZE_ROLES], bundled_dims, (*place, "sizes", name))
        if "inputs" in table:
            check_all(table["inputs"], (*place, "inputs"))
        for key in ("more_inputs", "exceptions"):
            for at, inner in enumerate(table.get(key, [])):
                check_all(inner, (*place, key, at))

    check_all(document.read(FILE_SHAPE), ())
