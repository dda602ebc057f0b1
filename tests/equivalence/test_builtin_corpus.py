import shutil
from collections import Counter

import pytest

import latentprog as lp
from latentprog.equivalence import build_prompt


@pytest.fixture(scope="module")
def corpus():
    return lp.ProgramCorpus.builtin()


def test_every_cell_is_filled(corpus):
    assert len(corpus) == 1600
    assert corpus.languages == ["python", "javascript", "cpp", "rust"]
    cells = Counter((program.task, program.algorithm, program.language) for program in corpus)
    assert (len(corpus.tasks), len(cells), set(cells.values())) == (100, 800, {2})
    assert len({task.category for task in corpus.tasks.values()}) == 8
    assert min(len(task.cases) for task in corpus.tasks.values()) >= 8


def test_the_naive_algorithm_comes_first_in_half_of_the_tasks(corpus):
    orders = Counter(tuple(a.naive for a in task.algorithms) for task in corpus.tasks.values())
    assert orders == {(True, False): 50, (False, True): 50}
    first = {program.task: program.algorithm for program in reversed(corpus.programs)}
    assert first == {task.id: task.algorithms[0].name for task in corpus.tasks.values()}


def test_nothing_leaks(corpus):
    assert [str(finding) for finding in corpus.validate()] == []


def test_every_program_has_a_returned_expression(corpus):
    for program in corpus:
        spans = build_prompt(program).spans
        assert program.language == "python" or spans["return_end"] < spans["code_end"], program


@pytest.mark.skipif(
    not all(map(shutil.which, ["bwrap", "node", "g++", "rustc"])),
    reason="needs bwrap, node, g++ and rustc",
)
def test_every_anonymised_program_compiles_and_passes(corpus):
    assert [str(failure) for failure in corpus.check(progress=False)] == []
