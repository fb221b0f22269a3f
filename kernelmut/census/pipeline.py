"""Keep the device and all cores busy: problems compile, meet the pool and run at full size side by side."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from kernelmut.census.building import Builds
from kernelmut.census.measuring import Census, Measurer
from kernelmut.census.plan import Plan
from kernelmut.census.stages import run_at_full_size, search_pool
from kernelmut.errors import BaselineError
from kernelmut.protocols.protocol import Protocol


def run_plans(
    plans: Sequence[Plan], protocols: Sequence[Protocol], census: Census, failures: dict[str, str]
) -> None:
    """A problem whose unmutated code fails goes into `failures`. Any other error closes the executor."""
    executor = census.executor
    # The largest inputs go first: they give the GPU the most work for the least compiling.
    plans = sorted(plans, key=lambda plan: -max(probe.elements for probe in plan.results.probes))
    lanes = max(1, min(executor.lanes.size, len(plans)))
    # A second GPU worker on one problem would spend its time loading the same binaries.
    workers_each = 1 if executor.on_gpu else executor.lanes.size // lanes

    with ThreadPoolExecutor(lanes) as searching, ThreadPoolExecutor(1) as at_full_size:
        try:
            searches = {
                searching.submit(
                    search_pool, Measurer(plan, census, workers_each), Builds(plan, executor)
                ): plan
                for plan in plans
            }
            pending: dict[Future[None], Plan] = dict(searches)
            while pending:
                census.progress("", "problems", len(plans) - len(pending), len(plans))
                # Without a timeout, a Ctrl-C that lands on another thread would go unnoticed.
                for future in wait(pending, timeout=1, return_when=FIRST_COMPLETED).done:
                    plan = pending.pop(future)
                    try:
                        future.result()
                    except BaselineError as error:
                        failures[plan.target.id] = str(error)
                        continue
                    if future in searches:
                        measurer = Measurer(plan, census, executor.full_size.size)
                        pending[at_full_size.submit(run_at_full_size, measurer, protocols)] = plan
                census.writer.flush()
            census.progress("", "problems", len(plans), len(plans))
        except BaseException:
            for threads in (searching, at_full_size):
                threads.shutdown(wait=False, cancel_futures=True)
            executor.close()
            raise
