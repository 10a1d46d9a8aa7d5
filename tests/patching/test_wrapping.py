import copy
import pickle
import re

import wrapt

from lightning_ddp_patches.patching.wrapping import Wraps


def doubling(wrapped, _, args, kwargs):
    return 2 * wrapped(*args, **kwargs)


class Base:
    def value(self):
        return 1

    @classmethod
    def name(cls):
        return cls.__name__


class Derived(Base):
    pass


def test_inherited_and_class_methods_are_wrapped_and_restored():
    wraps, before = Wraps(), dict(vars(Derived))
    wraps.wrap(Derived, "value", doubling)
    wraps.wrap(Derived, "name", doubling)
    assert (Derived().value(), Derived.name(), Base().value()) == (2, "DerivedDerived", 1)
    wraps.undo()
    assert dict(vars(Derived)) == before


def test_one_object_is_wrapped_and_is_saved_without_the_wrapper():
    wraps, chosen, before = Wraps(), Derived(), dict(vars(Derived))
    wraps.wrap(chosen, "value", doubling)
    assert (chosen.value(), Derived().value(), dict(vars(Derived))) == (2, 1, before)
    assert not re.search(b"wrapt|lightning_ddp_patches", pickle.dumps(chosen))
    for duplicate in (pickle.loads(pickle.dumps(chosen)), copy.deepcopy(chosen)):
        assert (duplicate.value(), duplicate.value.__self__) == (1, duplicate)
    wraps.undo()
    assert vars(chosen) == {}


def test_wraps_that_are_undone_oldest_first_leave_nothing():
    first, second, chosen = Wraps(), Wraps(), Derived()
    first.wrap(chosen, "value", doubling)
    second.wrap(chosen, "value", doubling)
    first.undo()
    assert chosen.value() == 2
    second.undo()
    assert vars(chosen) == {}


def test_a_wrapped_bound_method_pickles_and_copies():
    wraps, holder = Wraps(), Derived()
    wraps.wrap(Derived, "value", doubling)
    holder.method = holder.value
    for duplicate in (pickle.loads(pickle.dumps(holder)), copy.deepcopy(holder)):
        assert (duplicate.method(), duplicate.method.__self__) == (2, duplicate)
    wraps.undo()


def test_a_later_wrapper_of_someone_else_survives_undo():
    class Target(Base):
        pass

    wraps = Wraps()
    wraps.wrap(Target, "value", doubling)
    wrapt.wrap_function_wrapper(Target, "value", lambda wrapped, _, args, kwargs: wrapped() + 10)
    assert Target().value() == 12
    wraps.undo()
    assert Target().value() == 11
