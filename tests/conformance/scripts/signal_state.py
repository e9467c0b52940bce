import signal
import time

print([signal.getsignal(each) for each in (signal.SIGINT, signal.SIGPIPE, signal.SIGCHLD, signal.SIGUSR1)])
print(signal.pthread_sigmask(signal.SIG_BLOCK, []))
signal.signal(signal.SIGALRM, lambda *_: print("alarm"))
signal.setitimer(signal.ITIMER_REAL, 0.01)
time.sleep(0.2)
