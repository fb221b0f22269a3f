"""Lay out one problem's matrix: its programs, its probes, and the content keys that name them."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rows import (
    Environment,
    MutantRow,
    Origin,
    ProbeRow,
    ProblemRow,
    ProgramKind,
    Row,
    is_specialised,
)
from kernelmut.matrix.tables import Matrix, ProblemMatrix
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.rule import HARMLESS
from kernelmut.runtime.probe_jobs import BuildScope, MemoryTier, Program, Subject
from kernelmut.runtime.project_programs import ProjectProgram
from kernelmut.spec.probes.directed import SEARCH_VERSION, SEARCH_VERSION_WITH_EDGES
from kernelmut.spec.probes.edges import has_edges
from kernelmut.spec.probes.pool import probe_pool, scale_probe
from kernelmut.spec.probes.recipe import DTYPES, VIEWS, Probe
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.probes.variants import variant_probes
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.suite import Suite
from kernelmut.spec.targets.dependencies import versioned
from kernelmut.spec.targets.lowered_model import ModelTarget, substrate_at
from kernelmut.spec.targets.project_code import function_from
from kernelmut.spec.targets.target import Target
from kernelmut.support import hashing, limits, syntax
from kernelmut.support.languages import Language
from kernelmut.workflows.census.capacity import Capacity, tier_of
from kernelmut.workflows.census.mutants import Mutants, mutant_id
from kernelmut.workflows.census.reuse import Reuse, reads_log

_MODEL_SCOPE = 1
"""The key of a lowered model's only build scope. Such a model runs the same binaries on every probe."""


@dataclass(frozen=True)
class CensusPlan:
    """One problem's programs and probes, with the results that are stored so far."""

    target: Target
    results: ProblemMatrix
    edits: Sequence[Edit | None]
    """Each program's edit, in the order of `results.mutants`. The original has none."""
    selected: Sequence[int]
    probes: list[Probe]
    wanted: frozenset[int]
    """The keys of the probes that this run asks for. The other probes come from earlier runs."""
    is_shard: bool
    subject: Subject
    scratch: Path
    needs_a_gpu: bool
    """Whether the problem has CUDA kernels, which are only compiled if there is no GPU."""
    _programs: dict[int, Program] = field(default_factory=dict)

    def program(self, index: int) -> Program:
        if index not in self._programs:
            key = self.results.mutants[index].key
            self._programs[index] = write_program(self.scratch, key, self.target, self.edits[index])
        return self._programs[index]

    @property
    def scopes(self) -> list[BuildScope]:
        """The groups of probes that every program is compiled for, the pool first.

        Of the probes that differ only in their values, a group holds just one.
        """
        scopes: dict[int, tuple[bool, dict[str, Probe]]] = {}
        sampled: dict[int, str] = {}
        for row, probe in zip(self.results.probes, self.probes, strict=True):
            if row.key not in self.wanted or (row.origin == Origin.VARIANT and probe.dtype != "float32"):
                continue
            if row.origin == Origin.SAMPLED:
                sampled[row.scope] = probe.dtype
            else:
                _, by_form = scopes.setdefault(row.scope, (row.specialised, {}))
                by_form.setdefault(probe.form, probe)
        own = [
            BuildScope(key, list(probes.values()), specialised)
            for key, (specialised, probes) in scopes.items()
        ]
        # Randomly sized cases are compiled at the pool's sizes. Any other binary is compiled when first run.
        return own + [
            BuildScope(key, [dataclasses.replace(probe, dtype=dtype) for probe in own[0].probes], False)
            for key, dtype in sampled.items()
            if key not in scopes
        ]

    def tier_of(self, probe: ProbeRow, *, oracle: bool = False) -> MemoryTier:
        recipe = self.probes[self.results.places[probe.key]]
        return tier_of(self.target, recipe, official=probe.specialised, oracle=oracle)

    def variants(self, dtype: str) -> list[int]:
        rows = enumerate(self.results.probes)
        return [at for at, row in rows if row.origin == Origin.VARIANT and self.probes[at].dtype == dtype]

    def scope_of(self, probes: Sequence[int]) -> BuildScope:
        forms = {self.probes[at].form: self.probes[at] for at in probes}
        return BuildScope(self.results.probes[probes[0]].scope, list(forms.values()), False)

    def add_probes(self, probes: Iterable[Probe]) -> list[ProbeRow]:
        """Add those of these probes that the plan lacks, and return their new rows."""
        problem, new = self.results, {}
        for probe in probes:
            if (key := _probe_key(problem.row.key, probe)) not in problem.places and key not in new:
                name, elements = f"directed/{_summary(probe)}", self.target.elements(probe.sizes)
                self.probes.append(probe)
                new[key] = ProbeRow(
                    key,
                    problem.row.key,
                    name,
                    Origin.DIRECTED,
                    probe.recipe,
                    elements,
                    False,
                    problem.pool_scope,
                )
        if new:
            problem.extend(list(new.values()))
        return list(new.values())

    def place_of(self, probe: Probe) -> int:
        return self.results.places[_probe_key(self.results.row.key, probe)]

    @property
    def cells_held(self) -> int:
        """How many cells of the selected programs have a result."""
        by_oracle = self.results.cells["outcome"][list(self.selected)] != NOT_RUN
        return int(by_oracle.sum()) + self.results.margins.runs_of(self.selected)

    def unselected(self, matrix: Matrix) -> frozenset[str]:
        """The ids of the programs that the problem's row lists, and that this plan leaves out."""
        earlier = set(self.results.row.mutants) - {row.key for row in self.results.mutants}
        return frozenset(matrix.mutant_rows[key].id for key in earlier)

    def new_rows(self, matrix: Matrix) -> list[Row]:
        """The rows of this plan that the matrix lacks, or holds in an older form."""
        results = self.results
        return [
            *(row for row in results.mutants if matrix.mutant_rows.get(row.key) != row),
            *(row for row in results.probes if matrix.probe_rows.get(row.key) != row),
            *([results.row] if matrix.problem_rows.get(results.row.id) != results.row else []),
        ]


def problem_key_of(target: Target, environment: Environment) -> int:
    """The content key of a problem's code, its options and the device."""
    return hashing.key(target.id, target.fingerprint, target.options, environment)


def write_program(scratch: Path, key: int, target: Target, edit: Edit | None) -> Program:
    """Write a program's source to a file, since Triton reads kernels from files.

    The file is named by a hash of its content, so it is never stale.
    """
    site, name = edit.call_site if edit else None, key
    if edit and site:
        # Every call that has this edit shares its file, and so its binaries.
        target = substrate_at(site)
        name = hashing.key(target.fingerprint, edit.id)
    elif isinstance(target, ModelTarget):
        return Program(key, target.path)
    elif target.project:
        return Program(
            key, ProjectProgram.of(target.project, target.substrate, edit, scratch).write(scratch, key)
        )
    path = scratch / f"program_{name:015x}.py"
    if not path.exists():
        path.write_bytes(syntax.encode_source(edit.apply(target.source) if edit else target.source))
    return Program(key, path, site)


def subject_of(target: Target, original: Program) -> Subject:
    """Describe a problem for a worker's jobs."""
    call_sites = " ".join(target.lowering.call_sites) if isinstance(target, ModelTarget) else None
    return Subject(target.substrate, original, target.path.parent, scale_probe(target), call_sites)


def make_plans(
    mutants: Sequence[Mutants], checkers: Sequence[Checker], matrix: Matrix, capacity: Capacity, scratch: Path
) -> tuple[list[CensusPlan], Reuse]:
    """Plan each problem, with the stored results that still hold for it.

    The caller holds the matrix's lock.
    """
    reuse = Reuse(matrix, scratch)
    reuse.claim_checks(checkers)
    for each in mutants:
        reuse.claim_problem(each.target, problem_key_of(each.target, matrix.environment))
    plans = [make_plan(each, checkers, matrix, capacity, scratch) for each in mutants]
    matrix.fill([plan.results for plan in plans])
    reuse.save()
    return plans, reuse


def make_plan(
    mutants: Mutants, checkers: Sequence[Checker], matrix: Matrix, capacity: Capacity, scratch: Path
) -> CensusPlan:
    """Plan one problem: its programs, its probes and their keys.

    Mutants that earlier runs selected from the same code stay in the problem's row, even if this run does not
    select them. For a user's problem, call `Reuse.claim_problem` first, which decides which stored results
    still hold.
    """
    target = mutants.target
    code = problem_key_of(target, matrix.environment)
    problem_key = versioned(code, matrix.dependencies.claimed_version(code))
    is_own = problem_key != code
    earlier = matrix.problem_rows.get(target.id)
    earlier = earlier if earlier and earlier.key == problem_key else None

    earlier_rows = filter(None, map(matrix.mutant_rows.get, earlier.mutants if earlier else ()))
    wanted_ids = mutants.selected | {row.id for row in earlier_rows}
    edits = [None, *(edit for edit in mutants.edits if mutant_id(target, edit) in wanted_ids)]
    programs = [(_mutant_row(target, problem_key, edit), edit) for edit in edits]
    has_cuda = any(edit.language is Language.CUDA for edit in mutants.edits)
    is_interpreted = capacity == Capacity.of(None) and not has_cuda
    made = _probes(target, problem_key, checkers, capacity, is_interpreted=is_interpreted)
    probes = {row.key: (row, probe) for row, probe in made}
    wanted = frozenset(probes)
    protocol_cases = {row.name for row, _ in probes.values() if row.is_case}
    for row in filter(None, map(matrix.probe_rows.get, earlier.probes if earlier else ())):
        if row.origin == Origin.SUITE or (row.is_case and row.name not in protocol_cases):
            probes.setdefault(row.key, (row, probe_from_recipe(row.recipe)))
    listed = list(probes)
    for row in matrix.directed_probes(problem_key):
        probes.setdefault(row.key, (row, probe_from_recipe(row.recipe)))

    rows = [row for row, _ in programs]
    lowering = target.lowering.to_text() if isinstance(target, ModelTarget) else None
    problem = ProblemRow(
        id=target.id,
        key=problem_key,
        title=target.problem.title,
        substrate=target.substrate.name,
        file=target.location,
        source=target.source,
        mutants=[row.key for row in rows],
        probes=listed,
        search=None if lowering else SEARCH_VERSION_WITH_EDGES if has_edges(target) else SEARCH_VERSION,
        lowering=lowering,
    )
    if mutants.alone:
        # Leave out earlier runs' programs. If one had the same binaries as a selected mutant, only one of the
        # two would be run.
        programs = [(row, edit) for row, edit in programs if edit is None or row.id in mutants.selected]
        rows = [row for row, _ in programs]
    subject = subject_of(target, write_program(scratch, rows[0].key, target, None))
    return CensusPlan(
        target=target,
        results=ProblemMatrix(problem, rows, [row for row, _ in probes.values()]),
        edits=[edit for _, edit in programs],
        selected=[
            at
            for at, row in enumerate(rows)
            if row.kind == ProgramKind.ORIGINAL or row.id in mutants.selected
        ],
        probes=[probe for _, probe in probes.values()],
        wanted=wanted,
        is_shard=mutants.is_shard,
        subject=dataclasses.replace(subject, reads_log=reads_log(scratch, code) if is_own else None),
        scratch=scratch,
        needs_a_gpu=has_cuda,
    )


def _mutant_row(target: Target, problem_key: int, edit: Edit | None) -> MutantRow:
    name = mutant_id(target, edit)
    key = hashing.key(problem_key, name)
    if edit is None:
        return MutantRow(key, problem_key, name, ProgramKind.ORIGINAL)
    return MutantRow(
        key=key,
        problem=problem_key,
        id=name,
        kind=ProgramKind.HARMLESS if edit.family == HARMLESS else ProgramKind.FAULT,
        edit=edit.id,
        call_site=edit.call_site,
        rule=edit.rule,
        family=edit.family,
        function=_function_of(target, edit),
        line=edit.line,
        before=edit.before,
        after=edit.after,
        race=any(rule.race for rule in fault_rules() if rule.id == edit.rule),
    )


def _function_of(target: Target, edit: Edit) -> str:
    """The name of an edit's function, with its file if that is not the problem's own."""
    if not target.substrate.is_elsewhere:
        return edit.function
    return function_from(target.path.parent, Path(edit.file), edit.function)


def _probes(
    target: Target, problem_key: int, checkers: Sequence[Checker], capacity: Capacity, *, is_interpreted: bool
) -> Iterator[tuple[ProbeRow, Probe]]:
    pool, variants = probe_pool(target), variant_probes(target)
    pool_forms = sorted({probe.form for _, probe in pool})
    variant_forms = {
        dtype: sorted({probe.form for _, probe in variants if probe.dtype == dtype}) for dtype in DTYPES
    }
    pool_recipes = {probe.recipe for _, probe in (*pool, *variants)}

    def row(name: str, probe: Probe, origin: Origin, *identity: str, scaled: bool = False) -> ProbeRow:
        specialised = is_specialised(origin)
        key = _probe_key(problem_key, probe, specialised, *identity)
        forms = pool_forms if origin in (Origin.POOL, Origin.SAMPLED) else [probe.form]
        forms = variant_forms[probe.dtype] if origin == Origin.VARIANT else forms
        dtype = [probe.dtype] if origin == Origin.SAMPLED and probe.dtype != pool[0].probe.dtype else []
        scope = _MODEL_SCOPE if isinstance(target, ModelTarget) else hashing.key(forms, specialised, *dtype)
        elements = target.elements(probe.sizes)
        # Only pool and suite probes must fit the interpreter. The others are shrunk or left out.
        must_fit = is_interpreted and origin in (Origin.POOL, Origin.SUITE)
        limit = limits.INTERPRETED_BYTES if must_fit else limits.TENSOR_BYTES
        limit.require(4 * elements, f"the probe {name} of {target.id}")
        return ProbeRow(key, problem_key, name, origin, probe.recipe, elements, scaled, scope)

    yield from ((row(name, probe, Origin.POOL), probe) for name, probe in pool)
    yield from ((row(name, probe, Origin.VARIANT), probe) for name, probe in variants)
    for checker in checkers:
        if isinstance(checker, Suite):
            for name, probe in checker.problems.get(target.id, []):
                if probe.recipe not in pool_recipes:
                    require_legal(target, probe)
                    yield row(name, probe, Origin.SUITE), probe
            continue
        for case in checker.procedure(target.substrate.name).cases:
            if (drawn := case.probe(target)) is None:
                continue
            probe = capacity.fitted(target, drawn)
            if target.elements(probe.sizes) <= capacity.limit:
                origin = Origin.PROTOCOL if case.has_official_sizes else Origin.SAMPLED
                # Two cases may give the same recipe on this problem, and each needs its own named row.
                yield row(case.name, probe, origin, *case.changes, scaled=probe != drawn), probe


def _probe_key(problem_key: int, probe: Probe, specialised: bool = False, *identity: str) -> int:
    return hashing.key(problem_key, probe.recipe, specialised, *identity)


def _summary(probe: Probe) -> str:
    """A name for a directed probe. It depends only on the probe, and not on the search that made it."""
    sizes = "x".join(map(str, probe.sizes.values()))
    return "/".join([sizes, *dict.fromkeys(map(str, probe.values.values())), *probe.manner])


def require_legal(target: Target, probe: Probe) -> None:
    """Raise if a probe from a file is outside the problem's schema."""
    substrate = target.substrate
    unclaimed = {
        "a backward pass": probe.backward and not substrate.backward,
        "strided inputs": probe.layout != "dense"
        and probe.edge != VIEWS
        and "strides" not in substrate.supports,
        "an independent batch, to sample rows from": probe.sampled_rows and not substrate.batch_dim,
    }
    if lacks := next((what for what, needed in unclaimed.items() if needed), None):
        raise InputError(f"a probe of {target.id} needs {lacks}, which {substrate.name} does not declare")
    if probe.edge_kind in substrate.excludes:
        raise InputError(f"a probe of {target.id} has {probe.edge_kind}, which {substrate.name} excludes")
    tensors = substrate.tensors_for(backward=probe.backward)
    probe.require_names(substrate.dims, tensors, f"a probe of {target.id}")
    limits.TENSOR_BYTES.require(4 * target.elements(probe.sizes), f"a probe of {target.id}")
    if probe.factor != 1:
        raise InputError(f"a probe of {target.id} has a factor, which may take it out of its schema")
    name, others = probe.alternative, target.substrate.alternatives.get(probe.alternative, ())
    if probe.options not in (target.options, *({**target.options, name: other} for other in others)):
        raise InputError(f"a probe of {target.id} must keep its options, {target.options}")
    for name, size in probe.sizes.items():
        if size < target.minimum(name):
            raise InputError(
                f"a probe of {target.id} has {name}={size}, under the least, {target.minimum(name)}"
            )
        if size != substrate.dims[name].nearest_legal(size):
            raise InputError(f"a probe of {target.id} has {name}={size}, which its schema rules out")
