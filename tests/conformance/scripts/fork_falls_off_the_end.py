import os

if child := os.fork():
    print("the child ended with", os.waitpid(child, 0)[1])
else:
    print("in the child")
