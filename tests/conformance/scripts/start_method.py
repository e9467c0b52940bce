import multiprocessing

print(multiprocessing.get_start_method(allow_none=True), multiprocessing.current_process().name)
multiprocessing.set_start_method("spawn")
print(multiprocessing.parent_process())
