"""What fused and sharded tables share on several ranks: how they train beside DDP."""
