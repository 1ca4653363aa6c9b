"""The `hccl` backend of torch.distributed, with gloo to carry the bytes."""
