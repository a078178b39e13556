"""Terms of one shape, stacked, and their values and derivatives.

With ``X = [1, x]``, a term is::

    sqrt(radicand) * exp(growth X - sum_i weights_i (rows_i X)^2 / 2) * p(features X) * factors

It has any number of rows: none for a polynomial, one for a wall. The exponent and the polynomial are
written in affine forms of their own, which keeps both centred however far the term is from the origin.
Anything else that it carries is a ``Factor``, and each kind of those is one file in ``factors``.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from symlmg.errors import LimitError
from symlmg.fields import FLOAT, Array, Field
from symlmg.fields.linalg import symmetrised

from . import polynomials
from .polynomials import CONSTANT, Basis

PARTS = ("rows", "weights", "growth", "features", "coefficients", "radicand")
MOST_NUMBERS = 500_000_000
MOST_DIMENSIONS = 500
#: From this degree on a polynomial can overflow at ordinary points, so it is skipped where its Gaussian is zero.
STEEP_DEGREE = 7


class FormsLaw(NamedTuple):
    """The joint Gaussian law of some affine forms of each term. The means are affine forms of the earlier state."""

    means: Array  # (terms, forms, 1 + dim)
    covariance: Array  # (terms, forms, forms)


#: Is shown the numbers that must be positive for an expectation to be finite.
Requirement = Callable[[Array], None]


@dataclass(frozen=True, eq=False)
class Factor(ABC):
    """For each term of a stack, a function of ``k`` affine forms that has some numbers of its own.

    A subclass adds no fields: stacking, tables, conversion and the merge key work from these. A method that
    returns a list of blocks means their sum, and unless it says otherwise each has the same terms in the same order.
    """

    forms: Array  # (terms, k, 1 + dim)
    numbers: Array  # (terms, any)
    #: Whatever else decides its code. All terms share it.
    variant: Any = ()

    name: ClassVar[str]
    #: Whether its size is never more than one.
    is_bounded: ClassVar[bool]
    #: Whether it has peaks without end.
    oscillates: ClassVar[bool] = False

    @property
    def is_signed(self) -> bool:
        """Whether it may be negative."""
        return True

    @property
    def operations(self) -> int:
        """About how many operations its value takes, which decides when and how it is compiled."""
        return 25

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.name, type(self).__name__, self.forms.shape[1], self.numbers.shape[1], self.variant

    def alone(self, field: Field) -> "Block":
        """The terms that are this factor and nothing else."""
        return ones(len(self.forms), self.forms.shape[2] - 1, field).times_factor(self)

    @abstractmethod
    def derivatives(self, h: Array, order: int, field: Field) -> list[Array]:
        """Value, slopes and curvatures up to ``order``, where its forms are ``h`` (terms, points, k)."""

    def exponent(self, h: Array, field: Field) -> Array | None:
        """The logarithm of a part that ``derivatives`` leaves out. It joins the term's exponent, against overflow."""
        return None

    def tilt(self, law: FormsLaw, own: Array, require: Requirement, field: Field) -> tuple[Self, Array | None]:
        """Reweight in place the law of the term's forms, of which ``own`` are this factor's, before any averaging.

        Returns the factor as it is afterwards, and any numbers (terms, k) by whose square roots the term is divided.
        """
        return self, None

    @abstractmethod
    def averaged(self, term: "Block", own: Array, shared: Array, field: Field) -> list["Block"]:
        """The expectation of ``term`` times this factor, whose forms are means; the polynomial is smoothed already.

        ``own`` is the forms' covariance, and ``shared`` that of the term's features with them. This is traced, so
        it may not look at values. It keeps the term's features first.
        """

    @abstractmethod
    def differential(self, change: Self, field: Field) -> list["Block"]:
        """The derivative, from ``change``, which holds those of the forms and the numbers."""

    @abstractmethod
    def times(self, other: "Factor", field: Field) -> list["Block"] | None:
        """The product with another factor, or None if the two stay side by side."""

    def joined(self, other: "Factor", field: Field) -> "Factor | None":
        """The product as one factor with the forms of both, for when noise correlates them; None if there is none."""
        return None

    def simplified(self, term: "Block", field: Field) -> list["Block"] | None:
        """``term`` times this factor in a more normal form, in any order; None if it is in normal form."""
        return None

    def integral(self, term: "Block", field: Field) -> list["Block"] | None:
        """Simpler terms with the same integral as ``term`` times this factor, whose Gaussian is flat somewhere."""
        return None

    @abstractmethod
    def bounds(self, low: Array, high: Array, field: Field) -> tuple[Array, Array, Array]:
        """Bounds on the sizes of its value, slopes and curvatures, while its forms lie between these (terms, k)."""

    def extremes(self, low: Array, high: Array, field: Field) -> tuple[Array, Array]:
        """A lower and an upper bound on its value there."""
        size = self.bounds(low, high, field)[0]
        return -size, size

    @abstractmethod
    def widths(self, field: Field) -> Array:
        """For each form, about the least change that the factor feels; zero at a jump."""

    def edges(self, field: Field) -> tuple[Array, Array]:
        """Affine forms that vanish where it changes fastest, and their ``widths``."""
        return self.forms, self.widths(field)

    def intervals(self) -> dict[int, Array]:
        """For each form that has two edges in place of one at zero, its lower and upper value (terms, 2) at them."""
        return {}

    @abstractmethod
    def to_sympy(self, forms: list[Any], numbers: list[Any]) -> Any:
        """The formula for one term, from those of its forms and numbers."""


@dataclass(frozen=True, eq=False)
class Block:
    rows: Array  # (terms, rank, 1 + dim)
    weights: Array  # (terms, rank); never negative
    growth: Array  # (terms, 0 or 1, 1 + dim)
    features: Array  # (terms, basis.count, 1 + dim)
    coefficients: Array  # (terms, len(basis))
    radicand: Array  # (terms,); differs from one only in exact work
    basis: Basis
    factors: tuple[Factor, ...]

    def __len__(self) -> int:
        return len(self.radicand)

    def __getitem__(self, terms: Any) -> "Block":
        return self.map(lambda part: part[terms])

    def map(self, function: Callable[[Array], Array]) -> "Block":
        return self.with_parts(*map(function, self.parts))

    @property
    def parts(self) -> tuple[Array, ...]:
        own = self.rows, self.weights, self.growth, self.features, self.coefficients, self.radicand
        return (*own, *(part for f in self.factors for part in (f.forms, f.numbers))) if self.factors else own

    def with_parts(self, *parts: Array) -> "Block":
        rows, weights, growth, features, coefficients, radicand, *more = parts
        pairs = zip(self.factors, more[::2], more[1::2])
        factors = tuple(type(f)(forms, numbers, f.variant) for f, forms, numbers in pairs) if more else ()
        return Block(rows, weights, growth, features, coefficients, radicand, self.basis, factors)

    @property
    def forms(self) -> Array:
        """Every affine form: the rows, the growth, the features, then those of each factor."""
        return np.concatenate([self.rows, self.growth, self.features, *(f.forms for f in self.factors)], axis=1)

    def with_forms(self, forms: Array) -> "Block":
        """The same terms with other affine forms, laid out as ``forms`` is, in any number of coordinates."""
        counts = [self.rank, self.growth.shape[1], self.basis.count, *(f.forms.shape[1] for f in self.factors)]
        pieces = iter(np.split(forms, np.cumsum(counts[:-1]), axis=1))
        return self.map_forms(lambda _: next(pieces))

    def map_forms(self, change: Callable[[Array], Array]) -> "Block":
        """The terms with this change made to all of their affine forms."""
        rows, growth, features = change(self.rows), change(self.growth), change(self.features)
        factors = tuple(replace(factor, forms=change(factor.forms)) for factor in self.factors)
        return Block(rows, self.weights, growth, features, self.coefficients, self.radicand, self.basis, factors)

    def times_factor(self, *factors: Factor) -> "Block":
        return replace(self, factors=tuple(sorted((*self.factors, *factors), key=lambda factor: factor.shape)))

    def without(self, *factors: Factor) -> "Block":
        kept = list(self.factors)
        for factor in factors:
            kept.remove(factor)
        return replace(self, factors=tuple(kept))

    @property
    def bare(self) -> "Block":
        """The Gaussians times the polynomials, without the factors."""
        return replace(self, factors=())

    def without_waves(self) -> "Block":
        return self.without(*(factor for factor in self.factors if factor.oscillates))

    def without_constant(self) -> "Block":
        """A polynomial less its constant monomial. Other terms stay as they are."""
        if not self.is_polynomial or self.basis.monomials[0]:
            return self
        coefficients = self.coefficients.copy()
        coefficients[:, 0] = 0.0
        return replace(self, coefficients=coefficients)

    def edges(self, field: Field) -> list[tuple[Array, Array]]:
        """The ``edges`` of each factor that has only so many."""
        return [factor.edges(field) for factor in self.without_waves().factors]

    @property
    def dim(self) -> int:
        return self.rows.shape[2] - 1

    @property
    def rank(self) -> int:
        return self.rows.shape[1]

    @property
    def shape(self) -> tuple[Any, ...]:
        own = self.rank, self.growth.shape[1], self.basis.count, self.basis.monomials
        return (*own, *(factor.shape for factor in self.factors)) if self.factors else own

    @property
    def width(self) -> int:
        """How many numbers one term holds."""
        return sum(part.size for part in self.parts) // len(self)

    @property
    def is_polynomial(self) -> bool:
        return not self.rank and not self.growth.shape[1] and not self.factors

    @property
    def is_plain(self) -> bool:
        return not self.factors

    @property
    def grows(self) -> bool:
        """Whether the terms may outgrow every polynomial."""
        return bool(self.growth.shape[1]) or not all(factor.is_bounded for factor in self.factors)

    @property
    def is_quadratic(self) -> bool:
        return self.is_polynomial and self.basis.degree <= 2

    @property
    def is_local(self) -> bool:
        """Whether the terms have a place: a Gaussian, an edge or a wave."""
        return bool(self.rank or self.factors)

    @property
    def is_unbounded(self) -> bool:
        """Whether the terms are not quadratic, and have nothing that is known to bound them."""
        rises = not self.rank and bool(self.basis.degree or self.grows) and not self.is_quadratic
        return rises or not all(factor.is_bounded for factor in self.factors)

    @property
    def is_signed(self) -> bool:
        """Whether a term may differ in sign from its first coefficient."""
        return bool(self.basis.degree) or any(factor.is_signed for factor in self.factors)

    @property
    def oscillates(self) -> bool:
        return any(factor.oscillates for factor in self.factors)

    def scaled(self, factor: Any) -> "Block":
        """Times one number, or one for each term."""
        return replace(self, coefficients=self.coefficients * np.asarray(factor)[..., None])


Blocks = tuple[Block, ...]


def term(dim: int, field: Field, basis: Basis = CONSTANT, **parts: Array) -> Block:
    """A block of one term. Parts that are left out are those of the constant one."""
    none = field.zeros((0, 1 + dim))
    defaults = (none, field.zeros(0), none, none, field.ones(1), field.ones(()))
    rows, weights, growth, features, coefficients, radicand = (
        parts.get(name, default)[None] for name, default in zip(PARTS, defaults)
    )
    return Block(rows, weights, growth, features, coefficients, radicand, basis, ())


def ones(count: int, dim: int, field: Field) -> Block:
    return term(dim, field)[np.zeros(count, int)]


def termwise(a: Block, b: Block, field: Field) -> Block:
    """Each term of one block times the same term of another. Their factors stand side by side."""
    # A feature that both have is kept once.
    same = (b.features[:, :, None] == a.features[:, None]).all(axis=(0, 3))
    new = ~same.any(axis=1)
    names = [a.basis.count + int(new[:i].sum()) if new[i] else int(row.argmax()) for i, row in enumerate(same)]
    with np.errstate(over="ignore", invalid="ignore"):
        basis, coefficients = polynomials.multiply((a.basis, a.coefficients), (b.basis, b.coefficients), names, field)
    growth = np.concatenate([a.growth, b.growth], axis=1)
    squared = a.radicand == b.radicand
    block = Block(
        np.concatenate([a.rows, b.rows], axis=1),
        np.concatenate([a.weights, b.weights], axis=1),
        growth.sum(axis=1, keepdims=True) if growth.shape[1] else growth,
        np.concatenate([a.features, b.features[:, new]], axis=1),
        coefficients * np.where(squared, a.radicand, field.one)[:, None],
        np.where(squared, field.one, a.radicand * b.radicand),
        basis,
        a.factors,
    )
    return block.times_factor(*b.factors) if b.factors else block


def times_forms(block: Block, factor: Array, forms: Sequence[Array], field: Field) -> Block:
    """Each term times a number and some affine forms, all given term by term."""
    for form in forms:
        if not (form[:, 1:] != 0).any():
            factor = factor * form[:, 0]
            continue
        factor = np.where((form != 0).any(axis=1), factor, field.zero)
        same = np.flatnonzero((block.features == form[:, None]).all(axis=(0, 2)))
        variable = polynomials.basis_of(1, [(0,)]), field.ones((len(block), 1))
        name = int(same[0]) if len(same) else block.basis.count
        basis, coefficients = polynomials.multiply((block.basis, block.coefficients), variable, [name], field)
        features = np.concatenate([block.features, form[:, None]], axis=1)[:, : basis.count]
        block = replace(block, features=features, coefficients=coefficients, basis=basis)
    return block.scaled(factor)


def times_exponential(block: Block, exponents: Array, field: Field) -> Block:
    """Each term times the exponential of a constant."""
    if not (exponents != 0).any():
        return block
    if not block.growth.shape[1] and not field.exact:
        # NumPy's own exponential reports an underflow, which recipes watch for.
        return block.scaled(np.exp(exponents) * (exponents > -708) if field is FLOAT else field.exp(exponents))
    growth = block.growth.copy() if block.growth.shape[1] else field.zeros((len(block), 1, 1 + block.dim))
    growth[:, 0, 0] += exponents
    return replace(block, growth=growth)


def stack(blocks: Sequence[Block]) -> Block:
    """Join blocks of one shape."""
    if len(blocks) == 1:
        return blocks[0]
    return blocks[0].with_parts(*map(np.concatenate, zip(*(block.parts for block in blocks))))


def by_shape(blocks: Sequence[Block]) -> Blocks:
    groups: dict[Any, list[Block]] = {}
    for block in blocks:
        if len(block):
            groups.setdefault(block.shape, []).append(block)
    return tuple(map(stack, groups.values()))


def check_count(terms: int, width: int, remedy: str) -> None:
    if terms * width > MOST_NUMBERS:
        raise LimitError(
            f"The result would have {terms:,} terms of {width:,} numbers, past the limit of "
            f"{MOST_NUMBERS:,} numbers; {remedy}."
        )


def centred(center: Array, field: Field) -> Array:
    """The affine forms ``x - center``; leading axes are batched."""
    identity = np.broadcast_to(field.eye(center.shape[-1]), (*center.shape, center.shape[-1]))
    return np.concatenate([-center[..., None], identity], axis=-1)


def derivatives(block: Block, points: Array, order: int, field: Field, first: int = 0) -> list[Array]:
    """Each term's value, gradient and Hessian, up to ``order``, with leading axes (terms, points).

    Derivatives are in the coordinates from ``first`` on. With a leading axis, each term has points of its own.
    """
    X = np.concatenate([field.ones((*points.shape[:-1], 1)), points], axis=-1)
    if not block.factors:
        return _bare_derivatives(block, X, [], order, field, first)
    places = [field.label(X @ factor.forms.mT, f"{factor.name}_argument") for factor in block.factors]
    exponents = [part for f, h in zip(block.factors, places) if (part := f.exponent(h, field)) is not None]
    found = _bare_derivatives(block, X, exponents, order, field, first)
    for factor, h in zip(block.factors, places):
        own, slopes = factor.derivatives(h, order, field), factor.forms[..., 1 + first :]
        field.label(own[0], factor.name)
        if order > 0:
            own[1] = own[1] @ slopes
        if order > 1:
            own[2] = slopes.mT[:, None] @ (own[2] @ slopes[:, None])
        found = product_rule(found, own)
    return found


def product_rule(f: Sequence[Array], g: Sequence[Array]) -> list[Array]:
    """The value, gradient and Hessian of a product, as far as those of its two factors are given."""
    found = [f[0] * g[0]]
    if len(f) > 1:
        found.append(f[0][..., None] * g[1] + g[0][..., None] * f[1])
    if len(f) > 2:
        mixed = f[1][..., :, None] * g[1][..., None, :]
        found.append(symmetrised(f[0][..., None, None] * g[2] + g[0][..., None, None] * f[2] + mixed + mixed.mT))
    return found


def _bare_derivatives(block: Block, X: Array, more: list[Array], order: int, field: Field, first: int) -> list[Array]:
    """Without the factors, and with ``more`` exponents, which count as constants.

    With ``E`` the exponential, ``a`` the gradient of its exponent, ``P = L' diag(w) L`` and ``d = F' grad p``::

        gradient = E (p a + d)        Hessian = E (p (a a' - P) + a d' + d a' + F' (hess p) F)
    """
    residuals = field.label(X @ block.rows.mT, "residual")
    pulls = residuals * block.weights[:, None]
    z = field.label(X @ block.features.mT, "feature")
    exponent = (X @ block.growth.mT).sum(axis=-1) + (pulls * residuals).sum(axis=-1) * (-field.one / 2)
    exponent = field.label(sum(more, exponent), "exponent")
    if block.factors and not (more or block.rank or block.growth.shape[1]):
        bell = field.ones(exponent.shape)
    else:
        bell = field.label((field.exp if more or block.growth.shape[1] else field.decay)(exponent), "gaussian")
    if block.rank and block.basis.degree >= STEEP_DEGREE and field.overflows:
        z = field.where(field.less(exponent, -750.0)[..., None], 0.0, z)
    coefficients = block.coefficients[:, None]
    value = bell * field.label(polynomials.evaluate(block.basis, coefficients, z, field), "polynomial")
    if order == 0:
        return [value]

    L, G, F = (part[..., 1 + first :] for part in (block.rows, block.growth, block.features))
    slope = G.sum(axis=1)[:, None]
    lower, coefficients = polynomials.differentiate(block.basis, coefficients, field)
    d = (bell[..., None] * polynomials.evaluate(lower, coefficients, z[..., None, :], field)) @ F
    gradient = field.label(d + value[..., None] * slope - (value[..., None] * pulls) @ L, "slope")
    if order == 1:
        return [field.label(value, "term"), gradient]

    a = slope - pulls @ L
    precision = (L.mT * block.weights[:, None]) @ L
    hessian = a[..., :, None] * gradient[..., None, :] - value[..., None, None] * precision[:, None]
    if block.basis.degree:
        lowest, coefficients = polynomials.differentiate(lower, coefficients, field)
        curvature = symmetrised(polynomials.evaluate(lowest, coefficients, z[..., None, None, :], field))
        curvature = F.mT[:, None] @ (curvature @ F[:, None])
        hessian += d[..., :, None] * a[..., None, :] + bell[..., None, None] * curvature
    return [field.label(value, "term"), gradient, symmetrised(hessian)]
