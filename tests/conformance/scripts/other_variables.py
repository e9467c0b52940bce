import os

print([os.environ[f"TORCHELASTIC_{name}"] for name in ("RESTART_COUNT", "MAX_RESTARTS")])
print(os.environ["OMP_NUM_THREADS"], os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"], os.environ["GIVEN"])
print(os.path.isdir(os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"])))
