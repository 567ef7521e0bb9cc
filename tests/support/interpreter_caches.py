"""Cache the type objects that Triton's interpreter rebuilds for each operation, which takes a third of its time."""

import operator


def _memoize(function, get_key):
    results = {}

    def get_result(*arguments):
        if (key := get_key(*arguments)) not in results:
            results[key] = function(*arguments)
        return results[key]

    return get_result


def _memoize_attributes(cls, get_key):
    """Return a cached function from the constructor's arguments to the attributes that it sets."""
    initialize = cls.__init__

    def compute_attributes(*arguments):
        initialize(instance := object.__new__(cls), *arguments)
        return vars(instance)

    return _memoize(compute_attributes, get_key)


def install_caches():
    import triton.language as tl  # not before the caller has set TRITON_INTERPRET
    from triton.runtime import interpreter

    get_type_attributes = _memoize_attributes(
        tl.block_type, lambda dtype, shape: (dtype.name, *map(operator.index, shape))
    )
    get_tensor_attributes = _memoize_attributes(tl.tensor, lambda handle, type: type.name)
    tl.block_type.__init__ = lambda self, element_ty, shape: vars(self).update(get_type_attributes(element_ty, shape))
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(get_tensor_attributes(None, type), handle=handle)
    interpreter._get_np_dtype = _memoize(interpreter._get_np_dtype, operator.attrgetter("name"))
