"""Runs through Ray, on a real cluster on loopback, with the interpreter."""

import contextlib
import ipaddress
import os
import secrets
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from fixtures.runs import (
    FIXTURES,
    OFFICIAL,
    all_details,
    assert_same_results,
    descendants,
    kernelmut,
    paused_midway,
    stored,
)
from ray.cluster_utils import Cluster

from kernelmut import api
from kernelmut.errors import IncompleteError, InputError
from kernelmut.matrix.rows import Environment
from kernelmut.matrix.tables import Matrix
from kernelmut.runtime.cluster.connection import LOOPBACK, loopback_only, node_options
from kernelmut.spec.targets.target import resolve
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.cluster.actor import ActorSetup
from kernelmut.workflows.census.cluster.actors import common_setup, placements
from kernelmut.workflows.census.cluster.shards import split
from kernelmut.workflows.census.cluster.transfer import pack_sources
from kernelmut.workflows.census.mutants import MutantSelection, make_mutants

OPTIONS = ("--rule", "drop-clamp", "--rule", "drop-store", "--protocol", OFFICIAL, "--device", "cpu")


@pytest.fixture(scope="module")
def private_ray():
    """Keeps Ray's files and its token away from the user's. Socket paths must be short."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        yield


def add_node(cluster, cores, **options):
    with loopback_only():
        return cluster.add_node(node_ip_address=LOOPBACK, **node_options(cores, gpus=0), **options)


@pytest.fixture(scope="module")
def cluster(private_ray):
    """Its head offers no CPU, so it gets no actor, and the driver outlives every node that works."""
    cluster = Cluster(shutdown_at_exit=False)
    try:
        quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
        add_node(cluster, cores=0, no_monitor=True, _system_config=quick_to_notice)
        yield cluster
    finally:
        cluster.shutdown()


def resized(cluster, nodes):
    while len(cluster.worker_nodes) < nodes:
        add_node(cluster, cores=1)
    while len(cluster.worker_nodes) > nodes:
        kill_a_node(cluster)
    cluster.wait_for_nodes()
    return cluster.address


def kill_a_node(cluster):
    cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)


@pytest.fixture(scope="module")
def substrate(tmp_path_factory):
    """A user's file, which imports a module that lies beside it."""
    path = tmp_path_factory.mktemp("sources") / "mine.py"
    source = (FIXTURES / "scaled_relu.py").read_text()
    path.write_text(source.replace("import torch\n", "import torch\nimport beside_mine\n"))
    path.with_name("beside_mine.py").write_text("import json\n")
    return path


@pytest.fixture(scope="module")
def plain(substrate, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    assert kernelmut("run", substrate, *OPTIONS, "--out", folder).result()["funnel"]["witnessed"] > 1
    return folder


@pytest.fixture
def on_cluster(cluster, substrate, tmp_path):
    """The arguments for a run on so many nodes."""
    return lambda nodes: (substrate, *OPTIONS, "--ray", resized(cluster, nodes), "--out", tmp_path)


def network_addresses(pids):
    """Both ends of every TCP and UDP socket that these processes hold."""
    held = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
            with contextlib.suppress(OSError):
                held.add(str(descriptor.readlink()))
    for table in filter(Path.exists, map(Path("/proc/net").joinpath, ("tcp", "tcp6", "udp", "udp6"))):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if f"socket:[{fields[9]}]" in held:
                local, remote = fields[1:3]
                for end in (local,) if remote.endswith(":0000") else (local, remote):
                    raw = bytes.fromhex(end.partition(":")[0])
                    words = (raw[start : start + 4][::-1] for start in range(0, len(raw), 4))
                    address = ipaddress.ip_address(b"".join(words))
                    yield getattr(address, "ipv4_mapped", None) or address


def assert_private(pids):
    addresses = set(network_addresses(pids))
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses
    for pid in pids:
        with contextlib.suppress(OSError):
            assert "dashboard/dashboard.py" not in Path(f"/proc/{pid}/cmdline").read_text()


def test_two_nodes_give_the_result_of_a_plain_run(on_cluster, plain, substrate, tmp_path):
    with paused_midway("run", *on_cluster(nodes=2)) as run:
        assert_private(descendants(os.getpid()))
        with pytest.raises(InputError, match="another run is writing"):
            api.merge([plain], tmp_path)
    assert run.result()["run"]["stopped"] is None
    assert_same_results(tmp_path, plain)
    commands = [row.command for row in Matrix(tmp_path).runs]
    assert not any(str(substrate) in command for command in commands), "a node read the driver's file"
    # It is where `replay` looks.
    assert {details.file for details in all_details(tmp_path).values()} == {str(substrate)}


def test_a_node_that_dies_loses_nothing_and_counts_nothing_twice(cluster, on_cluster, plain, tmp_path):
    with paused_midway("run", *on_cluster(nodes=2)) as run:
        assert api.audit(OFFICIAL, matrix=tmp_path).matrix.funnel["not-run"] > 0
        kill_a_node(cluster)
    assert run.result()["run"]["stopped"] is None
    assert_same_results(tmp_path, plain)


def test_the_time_limit_stops_the_nodes_and_keeps_the_plan(on_cluster, plain, tmp_path):
    run = kernelmut("audit", *on_cluster(nodes=1), "--time-limit", 0)
    assert run.result(code=4)["protocols"][0]["scored"] == 0
    assert "time limit" in run.stderr
    assert all_details(tmp_path).keys() == all_details(plain).keys()


def test_a_rerun_runs_no_cell_and_a_broken_kernel_exits_with_3(on_cluster, plain, tmp_path_factory, tmp_path):
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    broken = tmp_path_factory.mktemp("sources") / "broken.py"
    source = (FIXTURES / "scaled_relu.py").read_text()
    broken.write_text(source.replace("0, BLOCK)", "0, BLOCK + 1)").replace("demo/1", "demo/9"))
    run = kernelmut("run", broken, *on_cluster(nodes=1))
    assert run.result(code=3)["run"]["cells"] == 0
    *progress, complaint = run.stderr.splitlines()
    assert progress[-1] == "2 of 2 problems done"
    assert complaint.startswith("kernelmut: demo/9: the unmutated code does not compile")
    assert all_details(plain).items() <= all_details(tmp_path).items()


def test_when_the_last_node_dies_what_arrived_is_kept(cluster, on_cluster, tmp_path):
    with paused_midway("run", *on_cluster(nodes=1)) as run:
        arrived = set(stored(tmp_path))
        kill_a_node(cluster)
    assert run.result(code=4)["funnel"]["not-run"] > 0
    assert "every node of the Ray cluster was lost" in run.stderr
    assert arrived <= set(stored(tmp_path))


def test_a_local_ray_is_private_and_saves_on_ctrl_c(private_ray, substrate, plain, tmp_path):
    with paused_midway("run", substrate, *OPTIONS, "--ray", "local", "--out", tmp_path) as run:
        assert_private([run.process.pid, *descendants(run.process.pid)])
        run.press_ctrl_c()
    assert run.result(code=4)["run"]["stopped"] == "it was interrupted"
    assert set(stored(tmp_path)) < set(stored(plain))


@pytest.mark.parametrize("actors", [1, 3, 50])
@pytest.mark.parametrize(
    "selection", [MutantSelection(), MutantSelection(sample=9, seed=3), MutantSelection(shard=(2, 3))]
)
def test_shards_hold_each_selected_mutant_once(selection, actors):
    targets = resolve([str(FIXTURES / "two_stage.py")])

    def selected(selection):
        return [name for mutants in make_mutants(targets, selection) for name in mutants.selected]

    shards = [selected(shard.selection) for shard in split(targets, selection, actors)]
    assert sorted(name for shard in shards for name in shard) == sorted(selected(selection))
    assert len(shards) >= min(2 * actors, len(selected(selection)) // 2)


def test_a_substrate_travels_with_the_modules_that_it_imports(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    (here / "tiles").mkdir(parents=True)
    (here / "mine.py").write_text((FIXTURES / "scaled_relu.py").read_text() + "from shapes import SIZE\n")
    (here / "shapes.py").write_text("import mine\nfrom tiles.sizes import SIZE\n")
    (here / "tiles" / "sizes.py").write_text("SIZE = 16\n")
    (here / "unrelated.py").write_text("not Python")
    targets = resolve(["L1/23", str(here / "mine.py")])
    sources = pack_sources(targets)
    shutil.rmtree(here)
    unpacked = resolve(sources.unpack(there))
    assert [(each.id, each.source) for each in unpacked] == [(each.id, each.source) for each in targets]
    folder = unpacked[1].path.parent
    names = {str(path.relative_to(folder)) for path in there.rglob("*.py")}
    assert names == {"mine.py", "shapes.py", "tiles/sizes.py"}


def node(name, alive=True, **resources):
    return {"NodeID": name, "Alive": alive, "Resources": resources}


def test_each_gpu_gets_an_actor_or_else_each_node():
    without_gpus = [node("head"), node("small", CPU=2.0), node("dead", alive=False, CPU=8.0, GPU=1.0)]
    nodes = [*without_gpus, node("large", CPU=8.0, GPU=2.0)]
    assert placements(nodes, "auto") == placements(nodes, "cuda") == ("cuda", ["large", "large"])
    assert placements(nodes, "cpu") == ("cpu", ["small", "large"])
    assert placements(without_gpus, "auto") == ("cpu", ["small"])
    with pytest.raises(IncompleteError, match="no GPU"):
        placements(without_gpus, "cuda")


H100 = ActorSetup("one", Environment("H100", "2.13", "3.9", 1, 1), Capacity(8, 8), "digest")


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"environment": H100.environment._replace(device="A100")}, "one has H100.*two has A100"),
        ({"environment": H100.environment._replace(triton="3.8")}, "Triton 3.9.*Triton 3.8"),
        ({"capacity": Capacity(4, 4)}, "one and two differ in memory"),
        ({"mutants_digest": "other"}, "two has another version of kernelmut"),
    ],
)
def test_unlike_nodes_are_refused(difference, message):
    twin = H100._replace(host="two")
    assert common_setup([H100, twin], "digest") == H100
    with pytest.raises(InputError, match=message):
        common_setup([H100, twin._replace(**difference)], "digest")


def test_an_address_that_nothing_answers_gets_one_line(substrate, tmp_path):
    with socket.socket() as not_listening:
        not_listening.bind((LOOPBACK, 0))
        address = "{}:{}".format(*not_listening.getsockname())
        run = kernelmut("run", substrate, "--ray", address, "--out", tmp_path / "matrix")
    assert run.code == 4
    assert run.stderr == f"kernelmut: no Ray cluster answers at {address}: Connection refused\n"
    assert not (tmp_path / "matrix").exists()


@pytest.mark.parametrize("address", ["", "locl", "127.0.0.1:port"])
def test_a_malformed_address_is_bad_usage(substrate, tmp_path, address):
    with pytest.raises(InputError, match="local, auto or HOST:PORT"):
        api.run(str(substrate), tmp_path, ray=address)


def test_a_missing_ray_names_the_extra(substrate, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(IncompleteError, match=r"kernelmut\[ray\]"):
        api.run(str(substrate), tmp_path, ray="local")
