"""Each public name's docstring has an example, and the example runs."""

import doctest
import inspect
import shutil

import pytest

import iclscope

FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


@pytest.fixture
def workspace(clone, distilgpt2, _finished, undrawn, unprinted, unshaped, short_probes):
    """What an example may use: `examples/`, the model `distilgpt2` and the run `runs/grok`."""
    shutil.copytree(_finished, "runs/grok")


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize("name", iclscope.__all__)
def test_the_examples_of_a_public_name_run(name):
    examples = doctest.DocTestFinder().find(getattr(iclscope, name), name, globs={})
    runner = doctest.DocTestRunner(optionflags=FLAGS)
    for example in examples:
        example.globs["iclscope"] = iclscope
        runner.run(example)
    assert runner.tries, "It has no example."
    assert not runner.failures


@pytest.mark.parametrize("name", iclscope.__all__)
def test_a_public_function_says_what_it_returns(name):
    public = getattr(iclscope, name)
    assert ("Returns:" if inspect.isfunction(public) else "Example:") in inspect.getdoc(public)
