"""Select, from the cases of a parametrised test, a subset that still has every pair of parameter values."""

import itertools


def _get_pairs(item):
    values = [(name, repr(value)) for name, value in item.callspec.params.items()]
    return set(itertools.combinations_with_replacement(values, 2))


def find_redundant_items(items):
    """Return the pytest items that add no pair to those selected. The selection is greedy and deterministic."""
    redundant_items, items_by_function = set(), {}
    for item in items:
        items_by_function.setdefault((item.parent, item.originalname), []).append(item)
    for function_items in items_by_function.values():
        uncovered_pairs = {item: _get_pairs(item) for item in function_items}
        while any(uncovered_pairs.values()):
            covered = uncovered_pairs.pop(max(uncovered_pairs, key=lambda item: len(uncovered_pairs[item])))
            for pairs in uncovered_pairs.values():
                pairs -= covered
        redundant_items.update(uncovered_pairs)
    return redundant_items
