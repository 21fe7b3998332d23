"""An expression asks and gives what OmegaConf's own visitor does."""

from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from sweeper.config.expressions import Expression

VALUES = {"n": 3, "s": "n", "none": None, "items": [1, {"a": 2.5}], "odd": r"a\1 ${b}"}
WORDS = st.sampled_from([*(f"${{{key}}}" for key in VALUES), "1", "2e3", "null", "true", "a b", r"\,", "''"])
FORMS = [
    "${{f:{},{}}}",
    "[{}, {}]",
    "{{k:{},j:{}}}",
    "'{} {}'",
    '"{}"',
    "{}{}",
    "${{a.{}}}",
    "${{{}}}",
    "${{{}:{}}}",
]
TEXTS = st.recursive(
    WORDS, lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner), max_leaves=6
)


def outcome(evaluate):
    asked = []

    def look_up(key, memo=None):
        asked.append(key)
        return VALUES.get(key, key)

    def call(name, args, args_str=None):
        asked.append((name, args))
        return args[-1]

    try:
        return repr((evaluate(look_up, call), asked))
    except OmegaConfBaseException:
        return "refused"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TEXTS.map("${{f:{}}}".format) | TEXTS)
@example("${f:'${n}',${n},${a.${s}}}")
@example(r"\${n} \\${n} ${items}")
@example("${a.${n}}")
def test_against_the_visitor(text):
    ours = outcome(lambda *answers: Expression.of(grammar_parser.parse(text)).value(*answers))
    assert ours == outcome(lambda *answers: GrammarVisitor(*answers, None).visit(grammar_parser.parse(text)))
