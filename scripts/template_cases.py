#!/usr/bin/env python3
"""Writes tests/data/templates.json: what Python's jinja2, set up as in transformers, makes of small templates."""

import functools
import json
from collections.abc import Callable
from pathlib import Path

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MESSAGES = [{"role": "user", "content": text} for text in (' Be "brief" é<b>\n', "<think>\nhm\n</think>\n\n{{ x }}")]
EXPRESSIONS = r"""
bos_token + eos_token, tools, add_generation_prompt, none ~ true, 7 / 2, -7 % 3, messages, (1,)
messages | tojson, {'b': [], 'a': {}, 1: [2.0, none, true]} | tojson(indent=2), [1] | tojson(indent='\t')
{'b': 1, 'a': 'é🦌'} | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':'))
' a b  c '.split(), ' a b c '.split(none, 1), ' a b c '.rsplit(none, 1), ''.split(','), 'a,b,c'.rsplit(',', maxsplit=1)
'a=b=c'.partition('='), 'a=b'.rpartition('x'), 'a\r\nb\rc\n'.splitlines(), 'a\nb'.splitlines(true)
'éabab'.find('b', 3), 'abc'.startswith('b', 1), 'abc'.endswith(('x', 'c')), 'abab'.rindex('a'), 'aaa'.count('a', -2)
'\x1f a\n'.strip(), 'xaxy'.rstrip('yx'), '\n\na'.lstrip('\n'), 12 | trim, 'ab'.removeprefix('a'), 'ab'.removesuffix('a')
"it's x_y".title(), 'aB'.capitalize(), '-5'.zfill(4), 'a'.ljust(3), 'a'.rjust(3, '.'), 'ab'.center(5), '{}!'.format(1)
messages[::-1][0].content.split('</think>')[-1].lstrip('\n'), messages[0]['content'][-5:], messages[9] is defined
messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('|'), messages[1:] | length
messages[0].get('name'), messages[0].get('name', 'd'), messages[0].items() | list, 'role' in messages[0], 'a' in x
'a' is sequence, {} is sequence, none is iterable, 1 is iterable, x is none, x | length, x | trim, x | default('d')
"""
TEMPLATES = [
    "  {% if true %}\r\n a\r\n  {%+ if true +%}\n b {% endif %}\n\t{# note #}\n  {{- 1 }}\n{% endif %}\n\nz\n",
    "{% set a = 1 %}{% generation %}\n{% set a = 2 %}{{ a }}{%- endgeneration -%} {{ a }} generation %}",
    "{% set n = namespace(sum=0) %}{% for i in range(9, 0, -1) %}{% if i == 8 %}{% continue %}"
    "{% elif i < 5 %}{% break %}{% endif %}{% set n.sum = n.sum + i %}{{ loop.previtem }}{% endfor %} {{ n.sum }}",
    "{% macro f(a, b=2) %}{{ a }}{{ b }}{% endmacro %}{% set c %} {{ f(1) + f(1, b=3) }} {% endset %}{{ c | trim }}",
]


class Generation(Extension):
    def __init__(self, environment: ImmutableSandboxedEnvironment) -> None:
        super().__init__(environment)
        self.tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("body"), [], [], body)

    def body(self, caller: Callable[[], str]) -> str:
        return caller()


def main() -> None:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(messages=MESSAGES, bos_token="<s>", eos_token="</s>", tools=None, add_generation_prompt=True)
    listed = [
        f"{{% for value in [{line}] %}}{{{{ value }}}}|{{% endfor %}}" for line in EXPRESSIONS.strip().split("\n")
    ]
    cases = [(source, jinja.from_string(source).render()) for source in listed + TEMPLATES]
    out = Path(__file__).parent.parent / "tests/data/templates.json"
    out.write_text(json.dumps(cases, ensure_ascii=False, indent=0) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
