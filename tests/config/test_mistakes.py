"""Each mistake is a sentence with the file, the key and the fix."""

import pytest

TOP = "defaults: [{model: mlp}, _self_]\nlr: 1\nepochs: 3\n"


@pytest.mark.parametrize(
    ("top", "section", "says"),
    [
        ("", "grid: {model.widht: [1]}", ["sweeper.grid varies model.widht", "Did you mean model.width?"]),
        ("", "grid: {width: [1]}", ["Did you mean model.width?"]),
        ("", "grid: {model: [mpl]}", ["model/mpl.yaml", "Did you mean mlp?"]),
        ("", "grid: {model: {width: [1]}}", ["sweeper.grid.model is a dict", "model.width: [1, 2]"]),
        ("", "grid: {lr: {values: [3, 4]}}", ["sweeper.grid.lr is a dict", "Write lr: [3, 4]."]),
        ("", "grid: {lr: {min: 0.1, max: 2}}", ["lr: interval(0.1, 2)", "sweeper.search"]),
        ("", "grid: lr:[1,2]", ["should be a dict or a list. In YAML, a colon needs a space after it."]),
        ("", "grid:\nlr: [1, 2]", ["sweeper.lr is not a setting", "indent it under sweeper.grid"]),
        ("", "resources: {gpus: 0.5}", ["0.5, and should be a whole number.", "sweeper.resources.per_gpu"]),
        ("", "cloud: {budget_usd: $5}", ["'$5', and should be a number."]),
        ("", "grid: {lr: []}", ["sweeper.grid.lr is empty"]),
        ("", "grid: {lr: }", ["sweeper.grid.lr is empty"]),
        ("", "grid: {lr: 'range(3,0)'}", ["sweeper.grid.lr", "is empty"]),
        ("", "grid: {lr: 'range(0,1,0)'}", ["sweeper.grid.lr", "step"]),
        ("", "grid: {lr: 'interval(0,1)'}", ["lr is an interval", "sweeper.search"]),
        ("", "grid: {lr: 'rnage(3)'}", ["sweeper.grid.lr", "rnage"]),
        ("", "grid: {lr: 'glob(*)'}", ["glob for lr"]),
        ("", "grid: [lr]", ["sweeper.grid is ['lr']"]),
        ("", "grid: {sweeper.retries: [1, 2]}", ["sweeper.retries, a setting of the whole sweep"]),
        ("", "grdi: {}", ["sweeper.grdi is not a setting. Did you mean sweeper.grid?"]),
        ("", "entyr: a:b\nentry: null", ["Did you mean sweeper.entry?"]),
        ("", "budget_usd: 3", ["Did you mean sweeper.cloud.budget_usd?"]),
        ("", "resources: {per_gup: 1}", ["Did you mean sweeper.resources.per_gpu?"]),
        ("", "resources: {per_gpu: many}", ["sweeper.resources.per_gpu is 'many'", "'auto'"]),
        ("", "resources: 2", ["sweeper.resources is 2", "gpus"]),
        ("", "metric: {goal: minimize}", ["sweeper.metric.name is missing"]),
        ("", "metric: {name: a, goal: min}", ["sweeper.metric.goal", "'minimize' or 'maximize'"]),
        ("", "retries: yes", ["sweeper.retries: true is not a number"]),
        ("", "timeout: 5", ["sweeper.timeout", "with a unit"]),
        ("", "timeout: 0s", ["sweeper.timeout", "write null"]),
        ("", "grid: {epochs: [1, 2]}\nrepeat: epoch", ["sweeper.repeat is epoch", "Did you mean epochs?"]),
        ("", "grid: {lr: 'range(1,3'}", ["'lr=range(1,3'", "Close its brackets"]),
        ("", "grid: {lr: 'interval(-1e308,1e308)'}", ["lr=interval", "finite bounds"]),
        ("sizes: [1]", "grid: {+sizes.3: [1]}", ["sizes is a list of 1"]),
        ("", "name: ../up", ["sweeper.name", "cannot name a folder"]),
        ("", "root: nowhere", ["sweeper.root is nowhere"]),
        ("", "patterns: ['loss (.*)']", ["sweeper.patterns", "(?P<loss>"]),
        ("", "grid: {lr: [1, 2], epochs: [1]}\nzip: [[lr, epochs]]", ["lr has 2 and epochs has 1"]),
        ("", "grid: {epochs: [1]}\nzip: [[epoch]]", ["sweeper.zip names epoch", "Did you mean epochs?"]),
        ("", "grid: {lr: [1]}\nzip: [lr]", ["sweeper.zip.0"]),
        ("", "grid: {lr: [1, 2]}\nexclude: [{lr: 3}]", ["sweeper.exclude", "matches no point", "[1, 2]"]),
        ("", "grid: {lr: [1, 2]}\nexclude: [{lr: true}]", ["matches no point"]),
        ("", "grid: {lr: [1]}\nexclude: [{lr: 1}]", ["drops every point"]),
        ("", "include: [{epohcs: 1}]", ["sweeper.include", "Did you mean epochs?"]),
        ("path: ???", "command: [python, job.py]", ["path is ???", "path=VALUE"]),
        ("path: ???", "name: ${path}", ["path is ???", "path=VALUE"]),
        ("lr: 2", "", ["line 4", "duplicate key lr", "line 2"]),
        ("m: {1: a, 1: b}", "", ["duplicate key 1"]),
        ("a: ${epohcs}", "", ["a refers to ${epohcs}", "Did you mean epochs?"]),
        ("a: ${lr", "", ["a has a broken interpolation"]),
        ("a: ${b}\nb: x${a}", "", ["refers to itself (a -> b -> a)"]),
        ("a: {b: '${a}'}", "", ["refers to itself"]),
        ("a: ${eval:'1+1'}", "", ["resolver eval, which does not exist"]),
        ("a: ${div:1,0}", "", ["a cannot work out ${div:1,0}"]),
        ("a: ${mul:x,2}", "", ["'x' is not a number"]),
        ("a: ${oc.env:NO_SUCH}", "", ["$NO_SUCH, which is not set"]),
        ("a: [${lr}]", "", ["line 4", "quote an interpolation"]),
        ("```", "", ["line 4", "Markdown fence"]),
        ("a:\u00a01", "", ["no-break space"]),
        ("", "grid: {LR: [1]}", ["Did you mean lr?"]),
        ("a:\n\tb: 1", "", ["line 5", "not tabs"]),
        ("a: !!python/object/apply:os.getcwd []", "", ["line 4"]),
        ("a: !!int x", "", ["not valid YAML"]),
        ("", "entry: jbo:main", ["sweeper.entry is jbo:main", "Did you mean job?"]),
        ("", "entry: job:mian", ["job.py defines no mian", "Did you mean main?"]),
        ("", "entry: job", ["module:function"]),
        ("", "prepare: job:setup", ["sweeper.prepare is job:setup"]),
        ("", "entry: null", ["does not say what to run"]),
        ("", "entry: job:main\ncommand: [python]", ["both set"]),
        ("", "command: [no-such-program]", ["no-such-program, which is not a program"]),
        ("", "command: [python, jbo.py]", ["Did you mean job.py?"]),
        ("", "identity: {extend: epoch}", ["sweeper.identity.extend is epoch", "Did you mean epochs?"]),
        ("", "identity: {extend: model.kind}", ["not a number"]),
        ("", "identity: {extend: epochs}\ngrid: {epochs: [1, 2]}", ["extend", "it is an axis"]),
        ("decay: ${div:${epochs},2}", "identity: {extend: epochs}", ["decay depends on epochs"]),
        ("copy: ${model}", "identity: {extend: model.width}", ["copy depends on model.width"]),
        ("", "identity: {ignore: [model]}\ngrid: {model.width: [1, 2]}", ["ignore", "it is an axis"]),
        ("", "identity: {ignore: [epoch]}", ["sweeper.identity.ignore names epoch", "Did you mean epochs?"]),
        ("", "search: {method: random}\ngrid: {lr: [1, 2]}", ["no end", "--count", "sweeper.search.runs"]),
        ("", "search: {runs: 3}\ngrid: {lr: [1, 2]}", ["needs a metric"]),
        ("", "search: {method: random, runs: 3}", ["nothing to draw"]),
        ("", "search: {method: random, runs: 3}\ngrid: {model: [mlp, cnm]}", ["Did you mean cnn?"]),
        ("", "early_stop: {}", ["early stopping needs a metric"]),
    ],
)
def test_in_the_file(groups, top, section, says):
    groups.config(TOP + top, section)
    message = groups.refusal()
    assert message.startswith("s.yaml")
    assert [part for part in says if part not in message] == [], message


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("epohcs=1", "Did you mean epochs?"),
        ("new=1", "write +new"),
        ("+lr=2", "++lr"),
        ("~lr=5", "it is 1"),
        ("~nothing", "deletes nothing"),
        ("model={depth:2}", "model.depth"),
        ("lr", "key=value"),
        ("lr=0.1,", "no space after a comma"),
        ("model=null", "Write ~model"),
        ("lr=a=b", "\"lr='a=b'\""),
        ("sweeper.retries=1,2", "cannot be an axis"),
        ("sweeper.retires=1", "Did you mean sweeper.retries?"),
        ("sweper.retries=1", "Did you mean sweeper.retries?"),
        ("hydra.job.name=a,b", "cannot be an axis"),
    ],
)
def test_on_the_command_line(groups, override, says):
    groups.config(TOP)
    message = groups.refusal(override)
    assert "the command line" in message and says in message, message


@pytest.mark.parametrize(
    ("section", "overrides", "says"),
    [
        ("grid: {lr: [0.1 0.2]}", [], "lr is the text '0.1 0.2'"),
        ("grid: {lr: [1, 2 3]}", [], "lr is the text '2 3'"),
        ("grid: {lr: [1, 2]}", ["lr=[0.1,0.2]"], "write lr=0.1,0.2"),
        ("", ["epochs=[1,2]"], "write epochs=1,2"),
        ("", ["lr="], "lr is empty"),
        ("repeat: 3", [], "seed: range(3)"),
        ("grid: {lr: [auto, 1, [1, 2]]}", [], None),
        ("grid: {lr: [[1, 2], [3, 4]]}", [], None),
    ],
)
def test_a_likely_slip_gets_a_note(groups, section, overrides, says):
    groups.config(TOP, section)
    notes = groups.load(*overrides).notes
    assert [says in note for note in notes] == ([True] if says else []), notes


def test_a_mistake_in_a_group_names_that_file(groups):
    groups.config(TOP)
    for text in ("width: ${nothing}", "width: 1\nwidth: 2", "width: ${a"):
        groups.write("model/mlp.yaml", text)
        assert groups.refusal().startswith("model/mlp.yaml")
    groups.write("model/mlp.yaml", "width: ???")
    assert groups.refusal("sweeper.name=${model.width}").startswith("model/mlp.yaml")


def test_an_axis_typed_over_a_grid_that_is_no_dict(groups):
    groups.config(TOP, "grid: 3")
    assert groups.params("sweeper.grid.lr=[1,2]") == [(1,), (2,)]


def test_a_group_that_is_not_chosen(groups):
    groups.config("defaults: [{model: '???'}]")
    assert "You must specify 'model'" in groups.refusal()


def test_what_is_named_must_be_a_config(here):
    here.config()
    assert "Did you mean s.yaml?" in here.refusal(config="s.yml")
    assert "Did you mean s.yaml?" in here.refusal(config="s")
    assert "sweeper run s.yaml key=value" in here.refusal("s.yaml", config="lr=1")
    assert "sweeper run -- python job.py" in here.refusal(config="job.py")
    assert "not a file" in here.refusal(config=".")
    assert "no sweeper.rehearsal" in here.refusal(rehearse=True)
    for text in ("[1]", "words"):
        here.write("s.yaml", text)
        assert "s.yaml holds no keys" in here.refusal()


def bomb(line, levels=40):
    return "\n".join(line.format(n=n + 1, m=n) for n in range(levels))


@pytest.mark.parametrize(
    ("top", "section"),
    [
        ("a: 0\nb: 0", "grid: {a: range(400), b: range(400)}"),
        ("a: 0", "grid: {a: range(1000000000000)}"),
        ("a: 0", "grid: {a: 'shuffle(range(0,1,1e-30))'}"),
        ("a: 0", "search: {method: random, runs: 100001}\ngrid: {a: [1, 2]}"),
        (f"a: 0\nb: {list(range(300))}", "grid: {a: range(100000)}"),
        ("#" * 2**20, ""),
        ("a: " + "[" * 100_000 + "]" * 100_000, ""),
        ("a0: &a0 [1]\n" + bomb("a{n}: &a{n} [*a{m}, *a{m}]"), ""),
        ("a0: &a0 [1]\n" + bomb("a{n}: &a{n} [*a{m}]"), ""),
        ("a0: &a0 {k: 1}\n" + bomb("a{n}: &a{n} {{<<: [*a{m}, *a{m}]}}", 30), ""),
        ("a0: x\n" + bomb("a{n}: ${{a{m}}}${{a{m}}}"), ""),
        ("a0: [1]\n" + bomb("a{n}: ['${{a{m}}}', '${{a{m}}}']"), ""),
        (bomb("a{m}: ${{a{n}}}", 500) + "\na500: 1", ""),
        ("a: " + "${" * 500 + "b" + "}" * 500, ""),
    ],
    ids=lambda text: text[:24],
)
def test_past_a_limit(here, top, section):
    here.config(top, section)
    message = here.refusal()
    assert message.startswith("s.yaml") and "limit" in message


@pytest.mark.parametrize(
    "top",
    [
        "a: &a [*a]",
        "a: ${pow:9,999999999}",
        "a0: 9\n" + bomb("a{n}: ${{mul:${{a{m}}},${{a{m}}}}}"),
        "defaults: [s]",
    ],
    ids=lambda text: text[:24],
)
def test_without_end(here, top):
    here.config(top)
    assert here.refusal().startswith("s.yaml")


def test_many_long_axes_are_refused_before_all_are_listed(here):
    here.config("", "grid: {" + ", ".join(f"k{n}: range(100000)" for n in range(40)) + "}")
    assert "with k5, the axes pass the limit" in here.refusal()
    parameters = "".join(f"  k{n:02}: {{min: 1, max: 100000}}\n" for n in range(40))
    here.write("s.yaml", f"program: job.py\nmethod: grid\nparameters:\n{parameters}")
    assert "with k05, the axes pass the limit" in here.refusal()


def test_defaults_that_are_too_large_together(here):
    here.write("a.yaml", f"a: {[0] * 1000}")
    here.write("b.yaml", f"b: {[0] * 49_500}")
    here.config("defaults: [b, a]")
    assert "its defaults pass the limit" in here.refusal()


def test_defaults_that_double_at_each_level(here):
    for level in range(25):
        here.write(f"d{level}.yaml", f"defaults: [/d{level + 1}@a, /d{level + 1}@b]")
    here.write("d25.yaml", "x: 1")
    here.config("defaults: [d0]")
    assert "limit" in here.refusal()


def test_a_path_that_hydra_cannot_hold_is_named(here):
    here.write("a${b/s.yaml", "x: 1")
    assert "a${b as an interpolation. Rename" in here.refusal(config="a${b/s.yaml", entry="job:main")
