import subprocess

print("before")
subprocess.run("echo from rank $RANK", shell=True, check=True)
print("after")
