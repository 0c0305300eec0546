"""Copy the weights and the optimizers' state from a survivor to a newcomer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from collsafe._course.belongings import Belongings
from collsafe._kept.outline import Outline
from collsafe._kept.rebuilding import rebuilt
from collsafe._respawn.frozen import Form, Frozen
from collsafe._respawn.link import Link
from collsafe._torch import survey

__protected__ = True


class Unsendable(Exception):
    """A value is of no kind that can be sent without a pickle."""


def send_model(link: Link, belongings: Belongings) -> None:
    weights = belongings.weights
    link.send_json([Form.of(weight)[:2] for weight in weights])
    for weight in weights:
        link.send(weight)
    for optimizer in belongings.optimizers:
        parameters = survey.parameters_of(optimizer)
        numbers = {id(weight): number for number, weight in enumerate(parameters)}
        # A few optimizers keep a count under a name, beside the state of each weight.
        state = [(numbers.get(id(key), key), value) for key, value in optimizer.state.items()]
        likes = {
            id(value): numbers[id(weight)]
            for weight, values in optimizer.state.items()
            if id(weight) in numbers and isinstance(values, Mapping)
            for value in values.values()
            if _is_like(value, weight)
        }
        send_value(link, state, likes)


def receive_model(link: Link, belongings: Belongings) -> None:
    weights = belongings.weights
    forms = [(tuple(shape), dtype) for shape, dtype in link.receive_json()]
    if forms != [Form.of(weight)[:2] for weight in weights]:
        raise RuntimeError(
            f"The new process has built a model of other shapes than rank {link.peer} has by now."
        )
    for weight in weights:
        link.receive_into(weight)
    for optimizer in belongings.optimizers:
        parameters = survey.parameters_of(optimizer)
        # ``load_state_dict`` would copy it all once more, and cast it to the weights' type.
        optimizer.state.clear()
        for key, value in receive_value(link, belongings.device, parameters):
            optimizer.state[parameters[key] if isinstance(key, int) else key] = value


def _is_like(value: object, weight: torch.Tensor) -> bool:
    """Whether ``empty_like`` of the weight gives a tensor of this layout and of these shards."""
    if not isinstance(value, torch.Tensor) or value.device != weight.device:
        return False
    return value.shape == weight.shape and value.stride() == weight.stride() and value.ndim > 0


# Gradients


def send_gradients(link: Link, gradients: list[torch.Tensor | None]) -> None:
    likes = {id(gradient): number for number, gradient in enumerate(gradients)}
    send_value(link, gradients, likes)


def receive_gradients(link: Link, weights: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    gradients: list[torch.Tensor | None] = receive_value(link, None, weights)
    return gradients


# Values that are too large for the locker


def send_large(link: Link, things: Mapping[str, Frozen]) -> None:
    large = {name: frozen for name, frozen in things.items() if frozen.is_large and frozen.tensors}
    link.send_json({name: frozen.forms for name, frozen in large.items()})
    for frozen in large.values():
        for tensor in frozen.tensors:
            link.send(tensor)


def receive_large(link: Link, things: Mapping[str, Frozen]) -> None:
    """Supply the tensors of those things that the survivor has in the same shapes."""
    for name, listed in link.receive_json().items():
        forms = [Form(tuple(shape), dtype, device) for shape, dtype, device in listed]
        frozen = things.get(name)
        own_forms = [] if frozen is None else frozen.forms
        fits = [form[:2] for form in forms] == [form[:2] for form in own_forms]
        if frozen is None or not (fits and frozen.is_large):
            for form in forms:
                link.receive_into(form.empty("cpu"))
            continue
        rooms = [form.empty(form.device) for form in own_forms]
        for room in rooms:
            link.receive_into(room)
        frozen.supply(rooms)


def caveats_of_large(things: Mapping[str, Frozen]) -> list[str]:
    """After ``receive_large``: a clause for each thing that is not as the lost rank had it."""
    caveats = []
    for name, frozen in things.items():
        if frozen.lacks_tensors:
            caveats.append(f"no other rank has a copy of {name}, which begins afresh")
        elif frozen.has_other_tensors:
            caveats.append(f"it has got {name} from a rank on which the values are different")
    return caveats


# Any nest of plain values, tensors and NumPy's numbers


def send_value(link: Link, value: object, likes: Mapping[int, int] | None = None) -> None:
    """``likes`` gives, by a tensor's id, the number of the receiver's tensor that it resembles."""
    outline = Outline(value, "the optimizer's state")
    if outline.caveats:
        raise Unsendable(outline.caveats[0])
    tensors = []
    descriptions = []
    for datum in outline.data:
        is_tensor = isinstance(datum.value, torch.Tensor)
        tensor = datum.value if is_tensor else torch.as_tensor(datum.value)
        tensors.append(tensor)
        like = (likes or {}).get(id(datum.value))
        descriptions.append([Form.of(tensor), is_tensor, like])
    link.send_json([outline.tree, descriptions])
    for tensor in tensors:
        link.send(tensor)


def receive_value(link: Link, device: torch.device | None, likes: Sequence[torch.Tensor]) -> Any:
    tree, descriptions = link.receive_json()
    data = []
    for (shape, dtype, senders_device), is_tensor, like in descriptions:
        form = Form(tuple(shape), dtype, senders_device)
        if like is not None:
            tensor = torch.empty_like(likes[like], dtype=form.empty("meta").dtype)
        else:
            tensor = form.empty(device if device and senders_device != "cpu" else "cpu")
        link.receive_into(tensor)
        data.append(tensor if is_tensor else tensor.numpy()[()])
    return rebuilt(tree, data)
