"""All that concerns torch.distributed's operations: the tap, stand-ins, and devices."""
