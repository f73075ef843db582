"""Writes code that works scalar by scalar, as the rate equations of a chemical network do.

It takes a vector apart, combines the entries, and puts a vector together in one of several ways.
"""

from tests.fuzz.families.writer import FLOATS, Writer


def generate(seed):
    w = Writer(seed, FLOATS)
    n = w.one_of(12, 12, 17, 17, 33) if w.is_large else w.one_of(2, 3, 3, 4, 4, 5, 6, 9)
    row = w.one_of((), (), (), (2,), (3,))  # the "scalars" may be short vectors
    x = w.argument((n, *row))
    rates = w.argument((n,))

    def write_body(y):
        entries = [f"{y}[{i}]" for i in range(n)]
        terms = []
        for _ in range(w.choose.randint(n // 2 + 1, n + 2)):
            a, b = w.choose.choices(entries + terms[-2:], k=2)
            rate = w.one_of(f"{rates}[{w.choose.randrange(n)}]", f"{w.choose.random():.2f}")
            forms = [f"{rate} * {a} * {b}"] * 4 + [f"{rate} * {a}", f"{a} / (2 + {b} ** 2)"]
            forms += [f"ua.where({a} > 0.1, {b}, {rate})", f"ua.exp(-{a} * {a})"]
            forms += [f"{a} * ua.sum({b})", f"ua.flip({a}) - {b}"] if row else []
            terms.append(w.bind(w.choose.choice(forms)))
        if w.chance(0.3):
            total = w.one_of(f"ua.zeros_like({y})", y)
            for term in terms:
                how = w.one_of("add", "add", "set")
                if w.chance(0.2):  # a read between the updates
                    term = f"{term} * {total}[{w.choose.randrange(-n, n)}]"
                total = w.bind(f"{total}.at[{w.choose.randrange(-n, n)}].{how}({term})")
            return total
        sums = [
            w.one_of(" - ", " + ", " * ").join(
                w.choose.choices(terms + entries[:1], k=w.one_of(1, 2, 3, 5))
            )
            for _ in entries
        ]
        if w.chance(0.2):
            return f"ua.concat([{', '.join(f'({text})[None]' for text in sums)}])"
        return f"ua.stack([{', '.join(sums)}])"

    f = w.function([w.values[x]], write_body)
    call = w.one_of(
        f"{f}({x})",
        f"ua.jacobian({f}, method='forward')({x})",
        f"ua.jacobian({f}, method='{w.one_of('forward', 'reverse')}')({x})",
        f"ua.scan(lambda y, _: (y + {f}(y) / 16, y[0]), {x}, length=3)[0]",
        f"vmap({f})({x} * {w.argument((w.one_of(2, 5, 9, 33), n, *row))})",
    )
    return w.program([call], derivative_share=0.1 if "jacobian" in call else 0.5)
