"""The conformance kit catches a provider whose offers to the optimiser are wrong."""

import dataclasses

import numpy as np
import pytest

import hybrid as hy
from hybrid.provider import Access, Argument, Kernel, Operation, Provider, operation
from hybrid.testing import Case, ConformanceError, check_provider


@operation
def double(x, out, **options):
    return Operation(Double.id, "double", {"x": Argument(x), "out": Argument(out, Access.WRITE)}, options)


class Double(Provider):
    id = "toy/double"

    def libraries(self):
        return []

    def open(self, session):
        raise NotImplementedError

    def reference(self, operation, arrays):
        addends = (array for name, array in arrays.items() if name.isdigit())
        total = operation.options.get("scale", 1) * 2 * arrays["x"] + sum(addends)
        arrays["out"][...] = operation.options.get("function", lambda total: total)(total)

    def alternatives(self, operation):
        return operation.options.get("ways", lambda operation: {})(operation)

    def absorb(self, operation, epilogue):
        arguments = {"x": operation.arguments["x"], "out": Argument(epilogue.out, Access.WRITE)}
        arguments |= {str(k): Argument(addend) for k, addend in enumerate(epilogue.addends)}
        options = {"scale": epilogue.scale} | ({"function": epilogue.function} if epilogue.function else {})
        options |= operation.options.get("fused", lambda epilogue: {})(epilogue)
        return ["the first way does not fit", Operation(self.id, "double", arguments, options)]


def twice(x, out, count):
    for i in hy.parallel(count):
        out[i] = x[i] + x[i]


def kernel(count):
    return lambda op: {"a kernel": [Kernel("twice", twice, (op["x"], op["out"], count))], "itself": [op]}


def check(**options):
    return check_provider(Case(double, np.linspace(-1, 1, 8), np.zeros(8), **options), device="cpu")


def test_sound_offers_pass():
    assert {"alternatives", "absorb"} <= set(check(ways=kernel(8)).checked)


@pytest.mark.parametrize(
    "options, name, text",
    [
        ({"ways": kernel(7)}, "alternatives", r"the way 'a kernel' is wrong.*first at \[7\]"),
        ({"ways": lambda op: {"other": [dataclasses.replace(op, options={"scale": 2})]}}, "alternatives", "'other'"),
        ({"ways": lambda op: [op]}, "alternatives", "must give a dict"),
        ({"ways": lambda op: 1 / 0}, "alternatives", "ZeroDivisionError"),
        ({"fused": lambda epilogue: {"scale": 1}}, "absorb", "a scale and a bias is wrong"),
        ({"fused": lambda e: {"function": lambda x: np.fmax(x, 0)} if e.activation else {}}, "absorb", "against nan"),
    ],
)
def test_wrong_offers_fail(options, name, text):
    with pytest.raises(ConformanceError, match=text) as caught:
        check(**options)
    assert caught.value.check == name
