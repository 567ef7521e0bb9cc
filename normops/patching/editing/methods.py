"""Make the edited version of a method. Only the statements of its chains differ from the original."""

import ast
import copy
import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType

from .. import chains, source
from ..report import Unproved
from .channel_norms import ChannelNormEditor, Link
from .syntax import HELPERS, ChainSites, Scope, conditions_of, helper, load

_RESUMES = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Conditions = list[ast.expr]  # the tests of the module's settings that a call must pass to reach an edit


@dataclass(frozen=True, eq=False)
class EditedMethod:
    stock: FunctionType
    innermost: FunctionType  # the stock function without its decorators
    function: FunctionType  # the edited one, with them
    chains: list[tuple[list[Link], Conditions]]
    names: frozenset[str]  # the norms and activations that it calls
    inherited: list["EditedMethod"]  # those that it calls through `super()`

    def with_inherited(self) -> list["EditedMethod"]:
        return [self, *(each for method in self.inherited for each in method.with_inherited())]


def edited(
    method: FunctionType, sites: ChainSites, computed: frozenset[str], inherited: Mapping[str, EditedMethod]
) -> EditedMethod | None:
    """None if there is nothing to edit. `computed` are the class's properties, and `inherited` its bases' edits."""
    code = source.innermost(method).__code__
    mentioned = frozenset(code.co_names)
    parents = tuple((name, edit) for name, edit in inherited.items() if name in mentioned and "super" in mentioned)
    if code.co_flags & _RESUMES or not code.co_argcount or not (parents or mentioned & sites.channel_norms):
        return None
    defaults_id = id(source.innermost(method).__defaults__)
    return _edited(method, code, defaults_id, ChainSites(*(names & mentioned for names in sites)), computed, parents)


@functools.cache
def _edited(
    method: FunctionType,
    code: CodeType,  # this and the defaults may be replaced in place, so the cache must tell them apart
    defaults_id: int,
    sites: ChainSites,
    computed: frozenset[str],
    parents: tuple[tuple[str, EditedMethod], ...],
) -> EditedMethod | None:
    innermost = source.innermost(method)
    tree = copy.deepcopy(original := source.syntax_tree(innermost))
    scope = Scope(code.co_varnames[0], frozenset(code.co_varnames) - set(code.co_cellvars), computed)
    inherited = _call_edited_parents(tree, dict(parents))
    editor = ChannelNormEditor(scope, sites)
    if sites.channel_norms:
        editor.edit(tree)
    if not (editor.chains or inherited):
        return None
    _check_variables_are_private(original, scope.self_name)

    return EditedMethod(
        method,
        innermost,
        _redecorated(method, source.rebuilt(innermost, tree, {HELPERS: chains, **inherited})),
        [(links, list(filter(scope.is_fixed_test, conditions_of(start, original)))) for links, start in editor.chains],
        sites.channel_norms | sites.activations,
        [parent for name, parent in parents if _variable(name) in inherited],
    )


def _check_variables_are_private(tree: ast.FunctionDef, self_name: str) -> None:
    for node in ast.walk(tree):
        match node:
            case ast.Name("locals" | "eval" | "exec") | ast.Call(ast.Name("vars"), []):
                raise Unproved("its code looks at its own variables")
            case ast.Name(name, ast.Store()) if name == self_name:
                raise Unproved(f"its code assigns to {name}")


def _variable(parent: str) -> str:
    return f"_normops_inherited_{parent}"


def _call_edited_parents(tree: ast.FunctionDef, parents: Mapping[str, EditedMethod]) -> dict[str, chains.Inherited]:
    """Edit each `super().name(...)`. Gives the variables that the edits need."""
    variables = {}
    for node in list(ast.walk(tree)):
        match node:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), name) as bound) if name in parents:
                parent, variable = parents[name], _variable(name)
                variables[variable] = chains.Inherited(
                    parent.stock, parent.function, parent.innermost, parent.innermost.__code__
                )
                node.func = helper("inherited", bound, load(variable), at=bound)
    return variables


def _redecorated(method: FunctionType, innermost: FunctionType) -> FunctionType:
    """Copies of the method's wrappers around another function. The rest of their state stays shared."""
    if (inner := source.wrapped(method)) is None:
        return innermost
    cell, cells = CellType(_redecorated(inner, innermost)), source.cells_of(method)
    cells |= {name: cell for name, each in cells.items() if source.contents(each) is inner}
    return source.twin(method, method.__code__, cells)
