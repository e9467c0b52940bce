"""Every time limit that is not a setting of ``Distributed``. Intervals of polling stay beside their loops."""

from dataclasses import dataclass


@dataclass(slots=True)
class TimeLimits:
    """In seconds. Each process has its own copy, ``LIMITS``, and reads it at every use so that tests can shrink it."""

    # Between hosts.
    #: For each step of the handshake.
    handshake: float = 10
    #: Between two heartbeats, unless ``host_timeout`` is so short that they have to be more frequent.
    heartbeat: float = 2
    #: For a process that is itself a rank to connect again once the job is failing. Its launcher will not wait long.
    urgent_reconnect: float = 1
    #: Between two log lines that say which hosts are awaited.
    reminder: float = 10
    #: For a host that has lost host 0 to find out whether host 0 is still running the job.
    probe: float = 3
    #: For all hosts to send their ranks' last lines, once the job has ended.
    last_lines: float = 1
    #: For the other hosts to hear that they may exit.
    release: float = 5
    #: For host 0 to answer at a loopback address, which it can only if it runs on the same machine.
    loopback_join: float = 15
    #: For a host that has been offered a number to come back with it, before another host is offered the same.
    offer: float = 30
    #: For further hosts to join an elastic job that has its fewest.
    last_call: int = 10

    # Finding the cause.
    #: After the first fault, for a more telling one to come from another host.
    settle: float = 0.2
    #: The same after a collective's error, because the rank that caused it may still be in its `finally` blocks.
    settle_after_collective: float = 5
    #: For all ranks to send their stacks.
    stacks: float = 3
    #: For a checkpoint, if ``hang_timeout`` is set and is shorter, and for the uploads that a failure leaves in flight.
    checkpoint: float = 3600
    #: With neither progress nor output, before the stacks are logged, if nothing tells how long that may take.
    quiet: float = 600
    #: The least for the same if the job has been making steps, or if some ranks wait for others.
    least_quiet: float = 45
    #: For a rank to stay in one collective or at one barrier, before the coordinator looks for a deadlock.
    standstill: float = 5
    #: Between two comparisons of the ranks' arrivals at their collectives: at first, and in a job that has run long.
    first_survey: float = 2
    survey: float = 30

    # On one host.
    #: For a rank's reports and lines to be sent as one batch.
    batch: float = 0.5
    #: For a fork server to have had no request, before it imports what a restart would otherwise wait for.
    idle_server: float = 15
    #: For the console to read a failed rank's last lines.
    console: float = 0.1
    #: For the log's reader to take anything, before the ranks and the verdict stop waiting for it.
    log_stall: float = 1
    #: For a slow reader to take the rest of the output, once the ranks have gone.
    log_flush: float = 5
    #: The same as the process exits, before it gives up what is left.
    log_at_exit: float = 300
    #: For a rank's threads and exit handlers, after a success.
    exit_handlers: float = 120
    #: The same once SIGTERM has come.
    exit_after_signal: float = 3
    #: The same after a failure, and for the other ranks' handlers for SIGTERM.
    exit_after_failure: float = 10
    #: For a rank to say that it needs that time.
    abort: float = 1
    #: For killed processes to go. One that waits in a GPU driver does not die at once.
    kill: float = 10
    #: For a supervisor or a launcher to kill its descendants and exit.
    clean_up: float = 15
    #: For a process that is itself a rank to come back from the user's function, once the job has failed.
    stuck: float = 2
    #: Between two uploads of the logs and the curves: at first, and at most.
    first_record: float = 3
    later_record: float = 60
    #: For a store that refuses one of those uploads. The next one makes up for it.
    record_timeout: float = 5
    #: For the last upload of the curves, which the job's result waits for.
    last_record: float = 2
    #: For the last upload of the logs. After a failure the pod may be about to be killed.
    last_logs: float = 300
    last_logs_after_failure: float = 10
    #: For a framework to load and to say which GPUs it can use.
    gpu_check: float = 120
    #: For mpirun, ssh-keygen or sshd to start, and for ssh to connect.
    program: float = 60
    #: For mpirun to exit after its ranks have succeeded.
    mpirun_exit: float = 30
    #: The same after they have failed.
    mpirun_abort: float = 1

    # Ending a registered task.
    #: Without host 0, each host waits this much longer than the one before it, so that the lowest stores the error.
    turn: float = 3
    #: For a host other than host 0 to store the error. A host that is cut off may not reach the store either.
    store_error: float = 20
    #: The same for host 0. If it fails, only its log has the cause.
    store_error_on_host_0: float = 60
    #: For host 0 to exit first. The operator deletes the pods that are still running, and host 0 has the fullest log.
    head_start: float = 5
    #: For the deck's last upload.
    deck: float = 10

    # The checkpoint store.
    #: For a failing call to succeed, counted from its first failure so that a long upload gets its retries too.
    store_timeout: float = 300
    #: The same for removing an old checkpoint, which the next save can do as well.
    removal_timeout: float = 2
    #: For a host to see a file that host 0 has written. A network file system caches that a file is missing.
    visibility: float = 15
    #: For an earlier attempt to renew its lease before it counts as dead.
    lease_expiry: float = 10
    #: For the job's lease to be withdrawn, once the ranks have gone.
    store_closing: float = 3
    #: For finding the checkpoint that the next attempt would resume from, after a failure.
    resume_hint: float = 3
    #: The same for a process that is itself a rank, which its launcher is about to kill.
    urgent_resume_hint: float = 0.3

    # SageMaker.
    #: For any call of the connector. Flyte waits 10 s, and then keeps nothing of the answer.
    connector_call: float = 8
    #: For a create that is throttled or unanswered to be repeated.
    create_job: float = 600
    #: For a job's status to become readable again.
    job_status: float = 3600


LIMITS = TimeLimits()
