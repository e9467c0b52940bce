import os

import torch
from torch.distributed.elastic.multiprocessing.errors import record


@record
def main():
    rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
    serves = rank == 0 and os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True"
    store = torch.distributed.TCPStore(os.environ["MASTER_ADDR"], port, is_master=serves, wait_for_workers=False)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.distributed.barrier()
    print("met through its own store")
    torch.distributed.destroy_process_group()


main()
