"""A passing wrapper leaves the one beneath it in place."""

from collsafe.integrations._shared.wrapping import do_nothing, wrapped


class Accelerator:
    def backward(self):
        return "plain"


def test_the_guards_wrapper_outlasts_that_of_a_replay():
    accelerator = Accelerator()
    with wrapped([(accelerator, "backward", lambda plain: f"guarded {plain()}")]):
        with wrapped([(accelerator, "backward", do_nothing)]):
            assert accelerator.backward() is None
        assert accelerator.backward() == "guarded plain"
    assert vars(accelerator) == {}
