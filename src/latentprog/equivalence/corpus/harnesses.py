"""The source text that runs a batch of programs on their cases, in each language.

Program n of a batch lies in a file `program_n`, followed by its calls. The batch's executable takes
the number of the first program to run, and prints each result as JSON on a line after `MARK`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

MARK = "@result "


@dataclass(frozen=True)
class Harness:
    """Templates of one language's files, with `$` fields, and its commands."""

    suffix: str
    program: str
    case: str
    main: str
    declare: str = ""
    invoke: str = ""
    build: Sequence[str] = ()
    run: Sequence[str] = ("./main",)


_CPP_MAIN = """\
$includes
$declarations
#include <cstdio>
#include <type_traits>

template <class T> void show(const T& value) {
    if constexpr (std::is_same_v<T, bool>) std::printf(value ? "true" : "false");
    else if constexpr (std::is_unsigned_v<T>) std::printf("%llu", (unsigned long long) value);
    else if constexpr (std::is_integral_v<T>) std::printf("%lld", (long long) value);
    else if constexpr (std::is_same_v<typename T::value_type, char>) {
        std::printf("\\"");
        for (char c : value)
            std::printf(c < ' ' || c == '"' || c == '\\\\' ? "\\\\u%04x" : "%c", c);
        std::printf("\\"");
    } else {
        const char* separator = "";
        std::printf("[");
        for (const auto& item : value) {
            std::printf("%s", separator);
            show(item);
            separator = ",";
        }
        std::printf("]");
    }
}
template <class T> void report(const T& value) {
    std::printf("\\n$mark");
    show(value);
    std::printf("\\n");
    std::fflush(stdout);
}
int main(int, char** arguments) {
    int first = 0;
    std::sscanf(arguments[1], "%d", &first);
$invocations
}
"""

HARNESSES = {
    "python": Harness(
        suffix="py",
        program="$source\n\nimport json as _json\n$cases",
        case="print('\\n$mark' + _json.dumps($call), flush=True)",
        main="import sys\nfirst = int(sys.argv[1])\n$invocations",
        invoke="if first <= $n: import program_$n",
        run=("python3", "main.py"),
    ),
    "javascript": Harness(
        suffix="js",
        program='"use strict"; $source\n;\n$cases',
        case="require('fs').writeSync(1, '\\n$mark' + JSON.stringify($call) + '\\n');",
        main="const first = Number(process.argv[2]);\n$invocations",
        invoke="if (first <= $n) require('./program_$n.js');",
        run=("node", "main.js"),
    ),
    "cpp": Harness(
        suffix="cpp",
        program="$source\ntemplate <class Report> void run_cases(Report report) {\n$cases\n}",
        case="report($call);",
        main=_CPP_MAIN,
        declare='namespace program_$n {\n#include "program_$n.cpp"\n}',
        invoke="if (first <= $n) program_$n::run_cases([](const auto& value) { report(value); });",
        build=("g++", "-std=c++17", "-w", "-D_GLIBCXX_ASSERTIONS", "main.cpp", "-o", "main"),
    ),
    "rust": Harness(
        suffix="rs",
        program="$source\npub fn run_cases() {\n$cases\n}",
        case="crate::report(&$call);",
        main=(
            "$declarations\n"
            'fn report(value: &dyn std::fmt::Debug) { println!("\\n$mark{:?}", value); }\n'
            "fn main() {\n"
            "let first: usize = std::env::args().nth(1).unwrap().parse().unwrap();\n"
            "$invocations\n}"
        ),
        declare="mod program_$n;",
        invoke="if first <= $n { program_$n::run_cases(); }",
        build=("rustc", "--edition=2021", "-Awarnings", "-Coverflow-checks=on", "main.rs"),
    ),
}


def includes_of(source: str) -> str:
    """A C++ program's `#include` lines, in a fixed order."""
    return "\n".join(sorted(set(re.findall(r"^#include.*", source, flags=re.MULTILINE))))
