"""The text of the helper functions that generated Python modules carry."""

ARGUMENTS = '''
def _argument(value, shape):
    """An array of floats whose last axes have this shape. Axes of length one may be left out."""
    if type(value).__name__ == "MaskedArray":
        value = value.astype(DTYPE).filled(math.nan)
    if getattr(getattr(value, "dtype", None), "kind", None) == "c":
        raise ValueError("Expected real numbers, got complex ones.")
    array = {np}.asarray(value, dtype=DTYPE)
    if array.shape[array.ndim - len(shape) :] == shape:
        return array
    if math.prod(shape) == 1:
        return array.reshape(array.shape + shape)
    raise ValueError(f"Expected an array whose last axes have shape {{shape}}, got {{array.shape}}.")
'''

NUMPY_SUPPORT = '''
# Once it has freed one large array, the C library reuses the memory of small ones instead of handing it back each time.
np.empty(2**20)


def _slices(start, stop, size):
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))


def _batched(body, inputs, shapes, *indices):
    """Run `body` on pieces of the broadcast inputs that fit in the processor's cache."""
    arrays = [(_argument(value, shape), shape) for value, shape in inputs]
    batch = np.broadcast_shapes(*(array.shape[: array.ndim - len(shape)] for array, shape in arrays))
    count = math.prod(batch)
    if len(arrays) > 1:
        arrays = [(np.broadcast_to(array, batch + shape), shape) for array, shape in arrays]
    arrays = [array.reshape(count, *shape) for array, shape in arrays]
    outputs = [np.empty((count, math.prod(shape)), DTYPE) for shape in shapes]
    for piece in _slices(0, count, 4096):
        columns = [np.ascontiguousarray(array[piece].transpose(*range(1, array.ndim), 0)) for array in arrays]
        with np.errstate(all="ignore"):
            results = body(*columns, *indices, rows=32768 // (piece.stop - piece.start))
        for output, entries in zip(outputs, results):
            for i, entry in enumerate(entries):
                output[piece, i] = entry
    outputs = [output.reshape(batch + shape)[()] for output, shape in zip(outputs, shapes)]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
'''

NUMPY_DECAY = '''
def _decay(exponents):
    """`np.exp`, which is slow where it underflows. If a sample shows that it does, those entries are skipped."""
    if not exponents[:, ::128].min() < -746:
        return np.exp(exponents)
    return np.exp(exponents, out=np.zeros_like(exponents), where=~(exponents < -746))
'''

JAX_SUPPORT = '''
def _stack(entries):
    return jnp.stack([jnp.asarray(entry, DTYPE) for entry in entries])


def _batched(body, inputs, shapes, *indices):
    """Map `body` over the broadcast inputs."""
    arrays = [(_argument(value, shape), shape) for value, shape in inputs]
    batch = jnp.broadcast_shapes(*(array.shape[: array.ndim - len(shape)] for array, shape in arrays))
    arrays = [jnp.broadcast_to(array, batch + shape).reshape(math.prod(batch), *shape) for array, shape in arrays]
    each = jax.vmap(lambda *one: [_stack(entries) for entries in body(*one, *indices)], axis_size=math.prod(batch))
    results = each(*arrays)
    outputs = [result.reshape(batch + shape) for result, shape in zip(results, shapes)]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
'''

JAX_SEARCH = '''
def _search(body, start, stop, state):
    """Repeat `state, done = body(counter, *state)` until done. The result counts as a constant for derivatives."""

    def advance(carried):
        counter, state, _ = carried
        state, done = body(counter, *state)
        return counter + 1, jax.lax.stop_gradient(_stack(state)), jnp.asarray(done, bool)

    first = jnp.asarray(start, int), jax.lax.stop_gradient(_stack(state)), jnp.asarray(False)
    return jax.lax.while_loop(lambda carried: (carried[0] < stop) & ~carried[2], advance, first)[1]
'''

JAX_ROUNDING = '''
def _rounded(product):
    """Keeps the compiler from fusing a product with a sum, so that x * x - y * y is zero when x equals y."""
    return jnp.where(product == product, product, jnp.nan)


def _quotient(above, below):
    """Keeps the compiler from multiplying by a reciprocal, so that 49 / 49 is one."""
    return above / jnp.where(above == above, below, above)
'''

JAX_GUARD = '''
def _guarded(function):
    """`function`, for which no change times an infinite or undefined slope is still no change.

    Otherwise a branch that is not taken, or a root of zero, would turn whole gradients into NaN.
    """
    guarded = jax.custom_jvp(lambda *args: function(*args))

    @guarded.defjvp
    def _(args, changes):
        total, huge = 0.0, jnp.finfo(DTYPE).max
        for i, change in enumerate(changes):
            slope = _guarded(jnp.vectorize(jax.grad(function, i)))(*args)
            finite = jnp.isfinite(slope)
            # Two huge factors overflow every change but zero.
            total += change * jnp.where(finite, slope, jnp.where(slope < 0, -huge, huge)) * jnp.where(finite, 1, huge)
        return guarded(*args), total

    return jax.jit(lambda *args: guarded(*(jnp.asarray(arg, DTYPE) for arg in args)))
'''

NUMPY_STEP = """
def _checked_step(t, steps):
    if np.ndim(t) or np.asarray(t).dtype.kind not in "iu" or not 0 <= t < steps:
        raise ValueError(f"t is {t!r}; give one whole step from 0 to {steps - 1}.")
    return int(t)
"""

JAX_STEP = '''
def _checked_step(t, steps):
    """A traced step cannot be refused for its value, so it is held within the range."""
    step, traced = jnp.asarray(t), isinstance(t, jax.core.Tracer)
    if step.ndim or step.dtype.kind not in "iu" or not (traced or 0 <= int(t) < steps):
        raise ValueError(f"t is {t!r}; give one whole step from 0 to {steps - 1}.")
    return jnp.clip(step.astype(int), 0, steps - 1)
'''
