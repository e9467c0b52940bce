import os

os.environ.update(OMP_NUM_THREADS="2", TORCH_DISTRIBUTED_DEBUG="INFO")
import torch

print(torch.get_num_threads(), torch.distributed.get_debug_level(), torch.distributed.is_torchelastic_launched())
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
for batch in torch.utils.data.DataLoader(torch.ones(4, 2) * torch.distributed.get_rank(), 2, num_workers=1):
    model(batch).sum().backward()
torch.distributed.all_reduce(model.weight.grad)
print(model.weight.grad)
torch.distributed.destroy_process_group()
