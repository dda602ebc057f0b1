import pytest

from latentprog.equivalence import Program, build_prompt


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("python", "def solve(a):\n    if a:\n        return 'é'\n    return a, max(a)§"),
        ("python", "def solve(a):\n    while a:\n        return a§\n    raise ValueError"),
        ("python", "def solve(a):\n    a.sort()§"),
        ("javascript", "function solve(a) {\n  return a.map(b => { return b; })§;\n}"),
        ("javascript", "const solve = (a) => a + 1§;"),
        ("cpp", "int solve(int a) {\n  if (a) return 1;\n  return a * 2§;\n}"),
        ("rust", "fn solve(a: i32) -> i32 {\n  if a > 0 { return 1; }\n  a * 2§\n}"),
        ("rust", "fn solve(a: i32) -> i32 {\n  if a > 0 { 1 } else if a < 0 { 2 } else { 3§ }\n}"),
        ("rust", "fn solve(a: i32) -> i32 {\n  match a { 0 => 1, _ => { a + 1§ }, }\n}"),
        ("rust", "fn solve(a: i32) -> i32 {\n  loop { if a > 0 { return a§; } f(a); }\n}"),
        ("rust", "fn solve(a: i32) -> i32 {\n  loop { if a > 0 { break a + 1§; } f(a); }\n}"),
        ("rust", "fn solve() -> u8 {\n  'a: loop { if f() { break 'a 1§; } loop { break; } }\n}"),
        ("rust", "fn solve(a: i32) -> i32 {\n  return a§;\n}"),
        ("rust", "fn solve() -> Vec<u8> { vec![1]§ }\nfn log() { println!() }"),
    ],
)
def test_return_end_is_the_last_character_of_the_last_returned_expression(language, marked):
    prompt = build_prompt(Program("t", "a", "1", language, marked.replace("§", "")))
    assert prompt.spans["return_end"] == (marked.index("§") - 1, marked.index("§"))


def test_spans_follow_the_template():
    program = Program("t", "a", "1", "cpp", "int solve() { return 7; }", "solve()")
    assert build_prompt(program).text == "int solve() { return 7; }\n\nsolve() // =>"

    prompt = build_prompt(program, "{comment} é {{\n{source}\n{call} ?")
    read = {name: prompt.text[start:end] for name, (start, end) in prompt.spans.items()}
    assert read == {"mean": program.source, "code_end": "}", "return_end": "7", "query": "?"}


@pytest.mark.parametrize("template", ["{call}", "{source}{source}", "{source}{other}", "{source}{"])
def test_refuses_a_bad_template(template):
    with pytest.raises(ValueError, match=r"holds \{source\} once"):
        build_prompt(Program("t", "a", "1", "python", "1"), template)
