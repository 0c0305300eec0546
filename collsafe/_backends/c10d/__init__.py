"""Teams over ``torch.distributed``: the tap, the store, stand-ins and abort."""
