"""What is copied of a callback that has no method for its state, and what is said to be lacking."""

import collections
import pickle
import threading

import pytest
import torch

pytest.importorskip("transformers")

from collsafe._respawn.frozen import Frozen
from collsafe.integrations._transformers.respawn.attributes import Attributes, Foreign


class Callback:
    def __init__(self):
        self.losses = []
        self.counts = collections.Counter()
        self.texts = [str(number) * 1000 for number in range(1000)]
        self.lock = None
        self.locks = []


def through_locker(attributes):
    return pickle.loads(pickle.dumps(Frozen(attributes.state_dict(), is_own=True))).thaw()


def test_data_go_into_the_objects_that_are_there_and_the_rest_is_named():
    old, new = Callback(), Callback()
    of_old, of_new = Attributes(old, Foreign()), Attributes(new, Foreign())
    old.losses.append(torch.tensor(2.0))
    old.counts["steps"] = 3
    old.lock = threading.Lock()
    old.locks.append(threading.Lock())
    old.grown = list(range(10**6))
    losses = new.losses
    new.later = True

    of_new.load_state_dict(through_locker(of_old))

    assert new.losses is losses and losses == [2.0]
    assert new.counts == {"steps": 3}
    assert not hasattr(new, "later")
    assert of_new.lacking == ["Callback.grown", "Callback.lock", "Callback.locks"]


def test_a_view_of_a_weight_stays_one():
    weight = torch.ones(3)
    callback = Callback()
    view = callback.view = weight.detach()
    attributes = Attributes(callback, Foreign(storages={weight.untyped_storage().data_ptr()}))
    attributes.load_state_dict(through_locker(attributes))
    assert callback.view is view
