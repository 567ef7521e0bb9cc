"""Questions about a method's syntax tree that the editor asks."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

HELPERS = "_normops"  # the name by which edited code knows `chains`

Node = TypeVar("Node", bound=ast.AST)


class ChainSites(NamedTuple):
    """The names of a module's submodules, by their part in a chain. They guide the edit, which is right for any."""

    channel_norms: frozenset[str]  # submodules that are a BatchNorm, a GroupNorm or an InstanceNorm, or end in one
    activations: frozenset[str]
    obstacles: frozenset[str]  # those that can take no part, such as a convolution
    group_norms: frozenset[str]  # those among `channel_norms` that are not a BatchNorm


class Sites:
    """The name under which 0.2.0 pickled `ChainSites`, with one more field."""

    def __new__(cls, channel_norms: frozenset[str], row_norms: object, *others: frozenset[str]) -> ChainSites:  # type: ignore[misc]
        return ChainSites(channel_norms, *others)


@dataclass(frozen=True)
class Scope:
    """What is known about the names in a method."""

    self_name: str
    locals: frozenset[str]  # without those that an inner function shares
    computed: frozenset[str]  # the module's attributes that run code when they are read, as a property does

    def child(self, node: ast.AST) -> str | None:
        """`name`, for `self.name`."""
        match node:
            case ast.Attribute(ast.Name(owner), name) if owner == self.self_name and name not in self.computed:
                return name
        return None

    def is_inert(self, node: ast.expr) -> bool:
        """Whether evaluating it only reads a variable or an attribute."""
        match node:
            case ast.Constant() | ast.Name():
                return True
            case ast.Attribute(ast.Name(owner), name) if owner == self.self_name:
                return name not in self.computed
            case ast.Attribute(owner):
                return self.is_inert(owner)
            case ast.Subscript(owner, ast.Constant() | ast.Name()):
                return self.child(owner) is not None
        return False

    def is_plain_test(self, node: ast.expr) -> bool:
        """Whether a condition looks only at flags, and at what is None."""
        match node:
            case ast.BoolOp(_, operands):
                return all(map(self.is_plain_test, operands))
            case ast.UnaryOp(ast.Not(), operand) | ast.Compare(operand, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                return self.is_plain_test(operand)
            case ast.Call(ast.Name("hasattr"), [ast.Name(self.self_name), ast.Constant(name)], []):
                return name not in self.computed
        return isinstance(node, ast.Name) or self.child(node) is not None

    def is_fixed_test(self, node: ast.AST) -> bool:
        """Whether a condition depends on the module's settings alone, and so is the same in every call."""
        if isinstance(node, (ast.BoolOp, ast.UnaryOp, ast.Compare)):
            return all(self.is_fixed_test(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        return isinstance(node, ast.Constant) or self.child(node) not in (None, "training")

    def assigned(self, statement: ast.stmt | None) -> str | None:
        """`name`, for `name = value`."""
        match statement:
            case ast.Assign([ast.Name(name)]) if name in self.locals:
                return name
        return None


def helper(name: str, *args: ast.expr, at: ast.AST) -> ast.Call:
    """A call of one of the functions in `chains`, on the line of the code that it replaces."""
    return located(ast.Call(helper_name(name), list(args), []), at)


def helper_name(name: str) -> ast.expr:
    return ast.Attribute(load(HELPERS), name, ast.Load())


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def store(name: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return located(ast.Assign([ast.Name(name, ast.Store())], value, lineno=0), at)


def located(node: Node, at: ast.AST) -> Node:
    return ast.copy_location(node, at)


def mentions(node: ast.AST, name: str) -> bool:
    return any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(node))


def only_argument(node: ast.AST) -> ast.expr | None:
    """`x`, for `f(x)`."""
    match node:
        case ast.Call(_, [argument], []) if not isinstance(argument, ast.Starred):
            return argument
    return None


def operands(node: ast.expr) -> list[ast.expr]:
    """The parts of an expression that are evaluated first, in their order, whatever their values are."""
    match node:
        case ast.Call(function, args, keywords):
            return [function, *args, *(keyword.value for keyword in keywords)]
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.Tuple(items) | ast.List(items):
            return items
        case ast.Attribute(owner) | ast.Subscript(owner):
            return [owner]
    return []


def blocks_in(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """The statement's own blocks, apart from those of a `try`, whose handlers could see a chain that is half done."""
    if isinstance(statement, (ast.If, ast.With, ast.For, ast.While)):
        yield statement.body
        yield getattr(statement, "orelse", [])


def following(statement: ast.stmt, rest: Sequence[ast.stmt]) -> list[ast.stmt]:
    """All that may run after a block of `statement` has ended, where `rest` follows the statement."""
    return [statement, *rest] if isinstance(statement, (ast.For, ast.While)) else list(rest)


def is_read(name: str, statements: Sequence[ast.stmt]) -> bool:
    """Whether the statements may read the value that the variable has before them."""
    return _is_live_after(name, statements) is None


def _is_live_after(name: str, statements: Sequence[ast.stmt], is_live: bool = True) -> bool | None:
    """Return whether the variable may still hold its value after the statements, or None if they may read it."""

    def is_used(tree: ast.AST) -> bool:
        uses = [(parent, node) for parent in ast.walk(tree) for node in ast.iter_child_nodes(parent)]
        return is_live and any(
            isinstance(node, ast.Name) and node.id == name
            for parent, node in uses
            if isinstance(parent, ast.AugAssign) or not isinstance(getattr(node, "ctx", None), ast.Store)
        )

    for statement in statements:
        match statement:
            case ast.If(test, body, orelse):
                if_true, if_false = (_is_live_after(name, branch, is_live) for branch in (body, orelse))
                if is_used(ast.Expr(test)) or if_true is None or if_false is None:
                    return None
                is_live = if_true or if_false
            case _ if is_used(statement):
                return None
            case ast.Assign(targets) if name in _stored(targets):
                is_live = False
        if any(isinstance(node, (ast.Break, ast.Continue)) for node in ast.walk(statement)):
            if any(map(is_used, statements)):  # a jump may pass over the assignment that would end the value's life
                return None
    return is_live


def bound_after_ifs(function: ast.FunctionDef) -> dict[ast.If, frozenset[str]]:
    """For each `if`, the variables that are sure to have a value after it."""
    nodes, found = list(ast.walk(function)), {}
    deleted = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)}
    deleted |= {node.name for node in nodes if isinstance(node, ast.ExceptHandler) and node.name}
    everything = frozenset(node.id for node in nodes if isinstance(node, ast.Name))

    def after(block: list[ast.stmt], bound: frozenset[str]) -> frozenset[str]:
        for statement in block:
            match statement:
                case ast.Return() | ast.Raise():
                    return bound | everything
                case ast.Assign(targets):
                    bound |= _stored(targets)
                case ast.If(_, body, orelse):
                    bound = after(body, bound) & after(orelse, bound)
                    found[statement] = bound - deleted
                case ast.For(target, _, body):
                    after(body, bound | _stored([target]))
                case ast.While(_, body) | ast.With(_, body):  # a context manager may swallow an error half-way
                    after(body, bound)
        return bound

    after(function.body, frozenset(node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)))
    return found


def _stored(targets: list[ast.expr]) -> set[str]:
    items = [each for target in targets for each in getattr(target, "elts", [target])]
    return {each.id for each in items if isinstance(each, ast.Name)}


def conditions_of(place: ast.AST, node: ast.AST) -> Iterator[ast.expr]:
    """The conditions under which the part of the function `node` that was at this place in the source is reached."""
    for field in "body", "orelse":
        block = getattr(node, field, [])
        for at, statement in enumerate(block):
            if statement.lineno <= place.lineno <= statement.end_lineno:  # type: ignore[attr-defined]
                if isinstance(node, ast.If):
                    yield node.test if field == "body" else negated(node.test)
                for earlier in block[:at]:
                    if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], (ast.Return, ast.Raise)):
                        yield negated(earlier.test)
                yield from conditions_of(place, statement)
                return


def negated(test: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.Not(), test)
