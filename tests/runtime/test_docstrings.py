"""What `help()` shows: each public function and forward names its arguments, and has an example that holds."""

import doctest
import inspect
import re

import pytest
import torch

import normops


@pytest.mark.parametrize("name", normops.__all__)
def test_the_docstring_names_every_argument_and_its_example_holds(name):
    public = getattr(normops, name)
    function = getattr(public, "forward", public)
    text = inspect.getdoc(function)
    arguments = set(re.findall(r"\w+", text.partition("Args:")[2].partition("Example:")[0]))
    assert set(inspect.signature(function).parameters) - {"self"} <= arguments
    examples = doctest.DocTestParser().get_doctest(text, {"torch": torch, "normops": normops}, name, None, 0)
    outcome = doctest.DocTestRunner(verbose=False).run(examples)
    assert outcome.attempted
    assert not outcome.failed


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_an_adding_module_has_the_signature_of_its_norm_and_three_more_options(name):
    plain, adding = (dict(inspect.signature(getattr(normops, each)).parameters) for each in (name, f"Add{name}"))
    for option in "dropout_p", "residual_scale", "residual_dtype":
        assert adding.pop(option).kind is inspect.Parameter.KEYWORD_ONLY
    assert list(adding.items()) == list(plain.items())
