"""`opscope comm plan`: from flags to ranked layouts, and from a layout back to flags."""

from opscope.api.workloads.predicting import check_dtype
from opscope.comm.building import build_job
from opscope.comm.flags import Flags
from opscope.comm.job import Job
from opscope.comm.predicting.cluster import Cluster
from opscope.comm.predicting.layouts import Choice, candidates, usual_batch
from opscope.comm.predicting.planning import Plan, plan
from opscope.errors import InputError
from opscope.messages import say
from opscope.report.progress import progress_bar

# With these at 1, flags describe the model and the settings, whatever layout they ask for.
_OF_A_LAYOUT = (*Choice._fields, "world_size", "expert_tensor_parallel_size", "global_batch")


def plan_flags(flags: Flags, cluster: Cluster, count: int) -> Plan:
    """Rank the layouts of the job that the flags describe, keeping what they say of the layout."""
    world_size = flags.get("world_size") or build_job(flags, _unsaid).layout.world_size
    base = build_job(flags | {name: 1 for name in _OF_A_LAYOUT if name != "recompute"}, _unsaid)
    if base.frame == "collective_test":
        raise InputError("--frame collective_test has no layout to choose; describe a model")
    batch = flags.get("global_batch") or usual_batch(base, world_size, flags)
    jobs = candidates(base, world_size, flags | {"global_batch": batch}, cluster.devices_per_node)
    if "global_batch" not in flags:
        say(f"no --global_batch was given, so {batch} is taken")
    check_dtype(base, cluster)
    with progress_bar() as progress:
        found = plan(jobs, cluster, count, progress)
    # Which flags have no effect depends on the layout, so it is said of the one that is chosen.
    build_job(flags | changed_flags(found.chosen, flags), say)
    return found


def changed_flags(job: Job, flags: Flags) -> Flags:
    """Return what must be added to the flags of a plan to describe one of its layouts."""
    usual = Choice()._asdict()
    if flags.keys() & {"model_size", "suite_row"}:  # which may bring a layout of their own
        usual |= {"tensor_model_parallel_size": None, "pipeline_model_parallel": None}
        usual |= {"expert_model_parallel_size": None} if job.model.experts else {}
    return {"global_batch": job.global_batch} | {
        name: value for name, value in Choice.of(job)._asdict().items() if value != usual[name]
    }


def _unsaid(notice: str) -> None:
    pass
