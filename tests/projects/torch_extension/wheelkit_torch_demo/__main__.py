"""Check the kernel against torch, on a GPU."""

import torch

from wheelkit_torch_demo import scale_add

x, y = torch.randn(2, 1_000_003, device="cuda")
torch.testing.assert_close(scale_add(2.5, x, y), 2.5 * x + y)
print(f"{x.numel()} values agree with torch {torch.__version__} on {torch.cuda.get_device_name()}")
