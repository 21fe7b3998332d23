"""Under torchrun each rank resumes with its own state, from one checkpoint."""

import pytest

from tests.standins.pool import control

torch = pytest.importorskip("torch")

JOB = """
    import os, random, torch, torch.distributed as dist, sweeper

    class Gathered:
        count = 0
        def state_dict(self):
            return {"all": {"count": self.count} if rank == 0 else {}}
        def load_state_dict(self, state):
            self.count = state["all"]["count"]

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.BatchNorm1d(500))
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    data, shard = torch.Generator().manual_seed(rank), torch.zeros(2 + rank)
    seen, gathered = {"sum": 0.0}, Gathered()
    state = dict(model=model, optimizer=optimizer, data=data, shard=shard, seen=seen, gathered=gathered)
    for step in sweeper.steps(4, **state):
        if step == 3 and "crash=1" in os.sys.argv[1] and "/1-" in os.environ["SWEEPER_ATTEMPT_DIR"]:
            raise RuntimeError("once")
        batch = torch.randn(4, 500, generator=data)
        optimizer.zero_grad()
        ddp(batch).relu().mean().backward()
        optimizer.step()
        shard += batch[0, : len(shard)]
        seen["sum"] += batch.sum().item()
        gathered.count += 1
    both = [None, None]
    mine = [shard.sum().item(), seen["sum"], gathered.count, model[0].weight.sum().item()]
    dist.all_gather_object(both, [*mine, model[1].running_mean.sum().item()])
    sweeper.log(both=both)
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_each_rank_resumes_with_its_own_state_and_what_they_share_is_saved_once(project):
    project.code(JOB)
    command = ["torchrun", "--nproc-per-node=2", "job.py"]
    project.config(
        {"crash": 0}, command=command, grid={"crash": [0, 1]}, checkpoint_every="0.001s", retries=1
    )
    said = control(project)[1]
    whole, resumed = project.by("crash")[0], project.by("crash")[1]
    assert [one.reason for one in resumed.attempts] == ["crashed", "done"], said
    assert '"from_step"' in project.results().attempt_dir(resumed.attempts[1]).metrics.read_text()
    assert resumed.metrics["both"] == whole.metrics["both"]
    assert whole.metrics["both"][0][:2] != whole.metrics["both"][1][:2]
    (path,) = project.folder.run(whole.id).glob("*/checkpoints/*.ckpt")
    assert torch.load(path, weights_only=False)["state"]["model"]["0.weight"].shape == (500, 500)
    assert path.stat().st_size < 1.1 * 2 * 500 * 500 * 4  # the weights and their momentum
