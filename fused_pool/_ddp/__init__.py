"""How fused and sharded tables train beside DistributedDataParallel (DDP)."""
