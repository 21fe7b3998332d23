"""What is decided without a cluster: where a sweep runs, its jobs, their script, and what Slurm's words mean."""

import json
import os
import shlex
import subprocess

import pytest

from sweeper.app.plan import make_plan
from sweeper.app.request import Request
from sweeper.backends.slurm import commands, reasons
from sweeper.backends.slurm.allocation import Allocation
from sweeper.backends.slurm.job import with_gpus
from sweeper.backends.slurm.script import JobSize, job_script
from sweeper.backends.slurm.sizing import slurm_plan
from sweeper.cli import plan as cli
from sweeper.engine import hardware
from sweeper.errors import SweeperError
from sweeper.settings.slurm import Slurm
from sweeper.trial.entry import as_dictconfig
from tests.config.conftest import Here

LAUNCHER = "defaults: [_self_, {override hydra/launcher: submitit_slurm}]\nx: 0\nhydra:\n  launcher: "


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Here(tmp_path)


def planned(*overrides, **flags):
    return slurm_plan(make_plan(Request("s.yaml", list(overrides), **flags)).launch)


def directives(script):
    return [line.removeprefix("#SBATCH --") for line in script.splitlines() if line.startswith("#SBATCH")]


def test_a_section_or_the_flag_chooses_slurm_and_another_flag_overrules_the_section(here):
    def mode(*overrides, **flags):
        return make_plan(Request("s.yaml", list(overrides), **flags)).mode

    here.config(section="resources: {gpus: 0}\nslurm: {}\ncloud: {budget_usd: 1}")
    assert [mode(), mode(local=True), mode(cloud=True), mode(address="a:1")] == [
        "slurm",
        "local",
        "cloud",
        "local",
    ]
    assert [mode("sweeper.slurm=null"), mode("sweeper.slurm=null", slurm=True)] == ["local", "slurm"]
    with pytest.raises(SweeperError, match="only one of --cloud and --slurm"):
        mode(cloud=True, slurm=True)
    with pytest.raises(SweeperError, match=r"has both sweeper\.slurm and sweeper\.hosts"):
        mode("sweeper.hosts=[lab1]")
    assert mode("sweeper.hosts=[lab1]", slurm=True) == "slurm"


@pytest.mark.parametrize(
    ("section", "jobs", "gpus", "cpus"),
    [
        ("slurm: {jobs: 3}", 3, 1, 4),
        ("slurm: {jobs: 99, gpus: 4}", 3, 4, 16),
        ("slurm: {jobs: 99}\nresources: {per_gpu: 5}", 2, 1, 4),
        ("slurm: {jobs: 99, gpus: 'a100:5'}\nresources: {gpus: 2, cpus: 12}", 5, 5, 24),
        ("slurm: {jobs: 99, cpus: 8}\nresources: {gpus: 0, cpus: 2}", 3, 0, 8),
        ("slurm: {jobs: 99}\ntakes: {gpu: A100, time: 1s}", 1, 1, 4),
        ("slurm: {jobs: 99}\nsearch: {method: tpe, runs: 6}\nmetric: {name: loss}", 6, 1, 4),
    ],
)
def test_no_more_jobs_are_planned_than_ten_runs_can_fill(here, section, jobs, gpus, cpus):
    here.config("x: 0", f"grid: {{x: range(10)}}\n{section}")
    found = planned()
    assert (found.jobs, found.size.gpus, found.size.cpus) == (jobs, gpus, cpus)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("slurm: {time: 4:00:00}", "sweeper.slurm.time: 14400 is not a duration"),
        ("slurm: {time: 1m}", "lower sweeper.stop_grace"),
        ("slurm: {gpus: 1}\nresources: {gpus: 2}", "a run needs 2 GPUs"),
        ("slurm: {gpus: 1}\nresources: {gpus: 0}", "would stand idle"),
        ("slurm: {cpus: 1}\nresources: {cpus: 2}", "a run needs 2 cores"),
        ("slurm: {gpus: -1}", "not a number of GPUs"),
        ('slurm: {partition: "a\\nrm x"}', "sweeper.slurm.partition: .* not one line"),
        ("slurm: {options: {mem: 4G}}", "Move it to sweeper.slurm.memory_gib"),
        ("slurm: {options: {gres: 'gpu:1'}}", "Move it to sweeper.slurm.gpus"),
        ("slurm: {options: {job_name: x}}", "sweeper decides job-name itself"),
        ("slurm: {options: {-p: x}}", "not a long option"),
    ],
)
def test_mistakes_name_their_setting(here, section, words):
    here.config(section=section)
    with pytest.raises(SweeperError, match=f"s.yaml: .*{words}"):
        planned()


def test_plan_shows_the_script_and_the_gpu_hours_and_writes_nothing(here, capsys):
    slurm = "slurm: {partition: gpu, time: 90m, gpus: 2, jobs: 3, memory_gib: 0.5, options: {gres: 'disk:9'}}"
    here.config(
        "x: 0", f"grid: {{x: range(8)}}\ntakes: {{gpu: A100, time: 30m}}\nresources: {{per_gpu: 1}}\n{slurm}"
    )
    cli.plan(Request("s.yaml"), as_json=True)
    found = json.loads(capsys.readouterr().out)["slurm"]
    assert found["est_gpu_hours"] == pytest.approx(4, rel=0.05)
    wanted = {"partition=gpu", "time=1:30:00", "gres=gpu:2,disk:9", "cpus-per-task=8", "mem=512M", "nodes=1"}
    assert wanted <= set(directives(found["script"]))
    cli.plan(Request("s.yaml"), as_json=False)
    text = capsys.readouterr().out
    assert "#SBATCH --partition=gpu" in text and "reserve 9 GPU-hours" in text and "as 3 jobs" in text
    assert not (here.path / "sweeps").exists()


def test_an_option_keeps_its_number_and_a_switch_has_no_value(here):
    here.config(section="slurm: {options: {threads_per_core: 1, nice: 0, exclusive: true, hold: false}}")
    assert directives(planned().script())[-3:] == ["threads-per-core=1", "nice=0", "exclusive"]


def test_the_users_text_stays_text_and_a_secret_stays_out_of_the_script(here, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hunter2hunter2")
    odd = "it's $(x) `y` #z"
    here.config(section=f'slurm: {{setup: "export T=${{oc.env:HUB_TOKEN}}", options: {{comment: "{odd}"}}}}')
    (root := here.path / odd).mkdir()
    command = ["sh", "-c", 'printf "%s\n" "$T" "$PWD" "$0"', odd]
    script = job_script(planned().settings, JobSize(0, None, 1), "name", root, root, command)
    assert "hunter2" not in script and shlex.split(directives(script)[-1]) == [f"comment={odd}"]
    printed = subprocess.check_output(["bash"], input=script, text=True, env=os.environ)
    assert printed.splitlines() == ["hunter2hunter2", str(root), odd]


@pytest.mark.parametrize(
    ("launcher", "wanted"),
    [
        ("{}", {"time": "1h", "gpus": 0}),
        (
            "{partition: p, timeout_min: 90, gpus_per_node: 2, cpus_per_gpu: 3, mem_gb: 8, array_parallelism: 5,"
            " setup: [a], exclude: n7, name: '${hydra.job.name}', max_num_timeout: 3}",
            {"partition": "p", "time": "90m", "gpus": 2, "cpus": 6, "memory_gib": 8, "jobs": 5}
            | {"setup": ["a"], "options": {"exclude": "n7"}},
        ),
        (
            "{gres: 'gpu:a100,disk:2', cpus_per_task: 2,"
            " additional_parameters: {time: 1-02, mem: 2048, account: a, mail-type: END, requeue: true}}",
            {"time": "26h", "gpus": "a100:1", "cpus": 2, "memory_gib": 2, "account": "a"}
            | {"options": {"gres": "disk:2", "mail-type": "END"}},
        ),
    ],
)
def test_the_submitit_launchers_settings_are_taken(here, launcher, wanted):
    here.config(LAUNCHER + launcher)
    assert planned(slurm=True).settings == Slurm.model_validate(wanted)


def test_the_launcher_alone_does_not_choose_slurm_and_yields_to_the_section(here):
    here.config(LAUNCHER + "{partition: p, qos: q}")
    plan = make_plan(Request("s.yaml"))
    assert plan.mode == "local" and "add --slurm" in plan.notes[0]
    settings = planned("sweeper.slurm.qos=mine").settings
    assert (settings.partition, settings.qos) == ("p", "mine")
    with pytest.raises(SweeperError, match=r"s\.yaml: hydra\.launcher has a value"):
        planned("hydra.launcher.additional_parameters={mem:lots}", slurm=True)


@pytest.mark.parametrize(
    ("words", "setting"),
    [
        ("invalid partition specified: gpu\nInvalid partition name specified", "partition"),
        ("Invalid account or account/partition combination specified", "account"),
        ("Invalid qos specification", "qos"),
        ("Invalid generic resource (gres) specification", "gpus"),
        ("Invalid feature specification", "constraint"),
        ("Requested node configuration is not available", "gpus, cpus, memory_gib"),
        ("Requested time limit is invalid (missing or exceeds some limit)", "time"),
        ("QOSMaxSubmitJobPerUserLimit\nJob violates accounting/QOS policy (size and/or time limits)", "jobs"),
        (
            "QOSMinGRES\nJob violates accounting/QOS policy (job submit limit, user's size and/or time limits)",
            "gpus",
        ),
    ],
)
def test_a_refusal_names_the_setting(words, setting):
    assert reasons.after_refusal(words, []).startswith(f"Change sweeper.slurm.{setting}")


def test_a_limit_on_one_job_is_told_from_one_that_passes():
    assert "change sweeper.slurm.time" in reasons.why_pending("QOSMaxWallDurationPerJobLimit", 0)
    assert not any(map(reasons.never_starts, ["QOSMaxGRESPerUser", "AssocGrpCpuLimit", "Priority", ""]))


def test_times_and_allocations_are_read_as_slurm_writes_them():
    times = ["0:59", "23:59:58", "1-00:00:01", "INVALID", "UNLIMITED"]
    assert list(map(commands.seconds, times)) == [59, 86398, 86401, 0, float("inf")]
    job = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "3"}
    assert Allocation.of(job | {"SLURM_MEM_PER_NODE": "0"}) == Allocation("7", 0, 3, None, "")
    assert Allocation.of(job | {"SLURM_MEM_PER_CPU": "2"}).memory_bytes == 6 << 20
    hidden = {"SLURM_MEM_PER_GPU": "5", "SLURM_JOB_GPUS": "4,5", "CUDA_VISIBLE_DEVICES": "0,1"}
    assert Allocation.of(job | hidden) == Allocation("7", 0, 3, 10 << 20, "0,1")


@pytest.mark.parametrize(
    ("slurm", "gres", "gpus"),
    [("{gpus: 3, options: {gres: false}}", [], 3), ("{options: {gres: 'shard:2'}}", ["gres=shard:2"], 1)],
)
def test_a_whole_node_or_a_shard_asks_for_no_gpu_and_the_job_expects_one(here, slurm, gres, gpus):
    here.config(section=f"slurm: {slurm}")
    script = planned().script()
    assert [line for line in directives(script) if line.startswith("gres")] == gres
    assert script.endswith(f" NUMBER {gpus}\n")


@pytest.fixture
def node(monkeypatch):
    """Be in a job on a node without NVML."""
    for name in (*hardware.VISIBLE, "SLURM_JOB_GPUS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(hardware, "_has_driver", lambda: False)
    return monkeypatch


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SLURM_JOB_GPUS"])
def test_a_jobs_gpus_count_without_nvml(node, name):
    node.setenv(name, "2,3")
    assert hardware.visible_gpus() == ["2", "3"]
    node.delenv("SLURM_JOB_ID")
    assert hardware.visible_gpus() == []


def test_a_job_that_is_to_have_gpus_takes_its_nodes_or_ends(node):
    allocation = Allocation.of(os.environ)
    with pytest.raises(SweeperError, match="was to have 2 GPUs"):
        with_gpus(allocation, 2)
    node.setattr(hardware, "visible_gpus", lambda: ["0", "1"])
    assert [with_gpus(allocation, wanted).gpus for wanted in (2, 0)] == ["0,1", ""]


@pytest.mark.parametrize(
    "files",
    [
        {"lab": "defaults: [submitit_slurm]\nLINES"},
        {"lab": "defaults: [site]", "site": "defaults: [submitit_slurm, _self_]\nLINES"},
        {"lab": "_target_: our_plugins.PackedSlurmLauncher\nLINES"},
    ],
)
def test_a_launcher_file_may_build_on_the_plugins(here, files):
    lines = "partition: p\naccount: 0123\ntimeout_min: 45\nadditional_parameters: {begin: 16:00}"
    for name, text in files.items():
        here.write(f"hydra/launcher/{name}.yaml", text.replace("LINES", lines))
    here.config("x: 0")
    found = directives(planned("hydra/launcher=lab", slurm=True).script())
    assert {"partition=p", "account=0123", "time=0:45:00", "begin=16:00"} <= set(found)


@pytest.mark.parametrize(
    ("launcher", "wanted"),
    [
        ("{additional_parameters: {exclusive: '', mem: 0}}", ["--exclusive\n", "--mem=0\n"]),
        ("{tasks_per_node: 2, additional_parameters: {gpus-per-task: 'a40:1'}}", ["--gres=gpu:a40:2\n"]),
        ("{gpus_per_node: 0, gpus_per_task: 1}", ["--gres=gpu:1\n"]),
        ("{gres: 'shard:1'}", ["--gres=shard:1\n", " NUMBER 1\n"]),
        ("{additional_parameters: {time: 1:30:00}}", ["--time=1:30:00\n"]),
        ("{setup: ['export DATA=\\${SLURM_TMPDIR}/data']}", ["\nexport DATA=${SLURM_TMPDIR}/data\n"]),
    ],
)
def test_a_launchers_values_reach_the_script(here, launcher, wanted):
    here.config(LAUNCHER + launcher)
    script = planned(slurm=True).script()
    assert [text for text in wanted if text not in script] == []


def test_what_a_launcher_says_and_the_jobs_do_not_get_is_named(here):
    here.config(LAUNCHER + "{signal_delay_s: 9, nodes: 2, gres: 'gpu:1', gpus_per_node: 4}")
    assert "not used: signal_delay_s, nodes, gpus_per_node (for gres)." in str(here.load(slurm=True).notes)
    here.config(LAUNCHER.replace("_slurm", "_local") + "{timeout_min: 5}")
    assert "these are not used: timeout_min." in str(here.load(slurm=True).notes)


def test_options_reach_sbatch_as_they_were_typed(here):
    here.config(section="slurm: {account: 012345, options: {begin: 16:00, time-min: 1:30:00, hold: yes}}")
    assert {"account=012345", "begin=16:00", "time-min=1:30:00", "hold"} <= set(
        directives(planned().script())
    )


def test_runs_under_a_submitit_launcher_are_each_a_job_of_its_own_to_submitit(here):
    here.config(LAUNCHER + "{}")
    first, second = (run.env for run in here.load("x=1,2").runs)
    assert first["SUBMITIT_EXECUTOR"] == "local"
    assert first["SUBMITIT_LOCAL_JOB_ID"] != second["SUBMITIT_LOCAL_JOB_ID"]


def test_a_nodes_variables_are_left_for_the_node_and_change_no_id(here, monkeypatch):
    monkeypatch.setenv("DISK", "/login")
    top = "a: ${oc.env:SLURM_TMPDIR,shared}/data\nb: ${oc.env:DISK}"
    here.config(top)
    at_home = here.one()
    on_slurm = here.one("sweeper.slurm.setup=['export DISK=/node']")
    assert (at_home.config, on_slurm.id) == ({"a": "shared/data", "b": "/login"}, at_home.id)
    for name, value in {"DISK": "/node", "SLURM_TMPDIR": "/local"}.items():
        monkeypatch.setenv(name, value)
    cfg = as_dictconfig(on_slurm.config)
    assert (cfg.a, cfg.b) == ("/local/data", "/node")
    here.config("a: ${oc.env:SLURM_NO_DEFAULT}")
    assert here.one(slurm=True).config == {"a": "<sweeper:later>${oc.env:SLURM_NO_DEFAULT}"}
