"""Defines every timeout and interval that is not a setting of ``Distributed``, apart from polling intervals."""

from dataclasses import dataclass


@dataclass(slots=True)
class TimeLimits:
    """The time limits, in seconds. Code reads them from ``LIMITS`` at every use, so that tests can shorten them."""

    # Limits on the connections between hosts.
    #: How long each step of the handshake between two hosts may take.
    handshake: float = 10
    #: The interval between heartbeats. A very short ``host_timeout`` makes them more frequent.
    heartbeat: float = 2
    #: How long a rank that an outer launcher started may take to reconnect once the job is failing. The limit is short
    #: because that launcher is about to kill all ranks.
    urgent_reconnect: float = 1
    #: The interval between the log lines that name the hosts which have not joined yet.
    reminder: float = 10
    #: How long a host that has lost its connection to host 0 tries to find out whether host 0 still runs the job.
    probe: float = 3
    #: How long host 0 waits, after the job's end, for all hosts to send their ranks' last lines of output.
    last_lines: float = 1
    #: How long host 0 waits for the other hosts to disconnect, after telling them that they may exit.
    release: float = 5
    #: The join timeout when another host is given a loopback address for host 0, which works only on one machine.
    loopback_join: float = 15
    #: How long a host index stays reserved for the host that asked for it, before another host can get it.
    offer: float = 30
    #: How long an elastic job that has its minimum of hosts waits for more (torchrun's ``last_call_timeout``).
    last_call: int = 10

    # Limits on diagnosing a failure or a hang.
    #: How long the coordinator waits after the first fault, in case the root cause is still to be reported.
    settle: float = 0.2
    #: How long the coordinator waits for the root cause after a collective has failed. The rank that caused the failure
    #: may still be in its `finally` blocks.
    settle_after_collective: float = 5
    #: How long the ranks may take to agree on the call at which they save. It doubles each time that they begin again.
    save_agreement: float = 2
    #: How long the coordinator waits for all ranks to send their stacks.
    stacks: float = 3
    #: How long a checkpoint may take before it counts as a hang, if ``hang_timeout`` is set and is shorter. This is
    #: also how long a failed job waits for its unfinished checkpoint uploads.
    checkpoint: float = 3600
    #: How long a job may have no progress and no output before its stacks are logged, if its step time is unknown.
    quiet: float = 600
    #: The least time without progress or output before the ranks' stacks are logged. It replaces ``quiet`` once the
    #: time per step is known, or while some ranks wait for others.
    least_quiet: float = 45
    #: How long a rank may stay in one collective or at one barrier before the coordinator looks for a deadlock.
    standstill: float = 5
    #: The shortest interval between straggler surveys, which compare when the ranks entered their collectives.
    first_survey: float = 2
    #: The longest interval between straggler surveys. The interval grows with the job's running time.
    survey: float = 30

    # Limits within one host.
    #: How long a rank's ``report()`` calls and output lines are collected before they are sent as one batch.
    batch: float = 0.5
    #: How long a fork server must be idle before it imports further slow modules, to speed up a restart.
    idle_server: float = 15
    #: How long the agent waits for a failed rank's last output to be read, before it reports the failure.
    console: float = 0.1
    #: How long a write to stdout or stderr may block before the ranks and the job's result stop waiting for it.
    log_stall: float = 1
    #: How long the job waits for its remaining output to be written to a slow reader, once the ranks have exited.
    log_flush: float = 5
    #: How long the exiting process waits for its remaining output to be written, before it drops the rest.
    log_at_exit: float = 300
    #: How long a rank may take, after a stop signal, to enter the user's function. Ranks never enter it all at once.
    start_after_stop: float = 3
    #: How long a rank's threads and exit handlers may run after the job has succeeded.
    exit_handlers: float = 120
    #: How long a rank's threads and exit handlers may still run once the host has received SIGTERM.
    exit_after_signal: float = 3
    #: How long the ranks' threads, exit handlers and SIGTERM handlers may run after the job has failed.
    exit_after_failure: float = 10
    #: How long a rank has, after the job has failed, to ask for time to clean up before it is killed.
    abort: float = 1
    #: How long to wait for killed processes to exit. A process that is blocked in a GPU driver does not die at once.
    kill: float = 10
    #: How long a supervisor or a launcher may take to kill its descendants and exit.
    clean_up: float = 15
    #: How long a task process that is itself a rank may stay in the user's function after the job has failed.
    stuck: float = 2
    #: The first interval between uploads of the logs and the metric curves. The interval doubles each time.
    first_record: float = 3
    #: The longest interval between uploads of the logs and the metric curves.
    later_record: float = 60
    #: How long a failing upload of logs or metric curves is retried. The next periodic upload makes up for a loss.
    record_timeout: float = 5
    #: How long the job's result waits for the last upload of the metric curves.
    last_record: float = 2
    #: How long the last upload of the logs may take after a success.
    last_logs: float = 300
    #: How long the last upload of the logs may take after a failure, when the pod may be about to be killed.
    last_logs_after_failure: float = 10
    #: How long nvidia-smi or neuron-ls may take to list the host's devices.
    device_listing: float = 60
    #: How long a framework may take to load and to list the GPUs that it can use.
    gpu_check: float = 120
    #: How long mpirun, ssh-keygen or sshd may take to start, and ssh to connect.
    program: float = 60
    #: How long mpirun may take to exit after its ranks have succeeded.
    mpirun_exit: float = 30
    #: How long mpirun may take to exit after its ranks have failed.
    mpirun_abort: float = 1

    # Limits on ending a task that runs on a Flyte cluster.
    #: If host 0 is lost, the other hosts take turns at storing the task's error, lowest index first. This is the delay
    #: between two turns.
    turn: float = 3
    #: How long a host other than host 0 tries to store the error. A host that is cut off may not reach the store.
    store_error: float = 20
    #: How long host 0 tries to store the task's error. If that fails, only host 0's log shows the cause.
    store_error_on_host_0: float = 60
    #: How long the other hosts delay their exit, so that host 0 exits first. The Kubernetes operator deletes the pods
    #: that are still running, and host 0 has the fullest log.
    head_start: float = 5
    #: How long the last upload of the Flyte deck may take.
    deck: float = 10

    # Limits on the checkpoint store.
    #: How long a failing storage call is retried. It counts from the first failure, so long uploads get retries too.
    store_timeout: float = 300
    #: How long a store may stay silent, and how long a part's upload may take until the link has proved slow.
    store_silence: float = 30
    #: How long one request to a store may take. It is long, since 32 parts may share a slow link.
    store_request: float = 900
    #: How long a failing part of an upload is sent again, before its whole file is begun anew.
    part_retries: float = 45
    #: How long the removal of an old checkpoint is retried. The limit is short because the next save tries again.
    removal_timeout: float = 2
    #: How long a host waits to see a file that host 0 has written. A network file system may cache its absence.
    visibility: float = 15
    #: How long an earlier attempt may leave its lease on the checkpoint folder unrenewed before it counts as dead.
    lease_expiry: float = 10
    #: How long the job waits for its lease on the checkpoint folder to be released, once the ranks have exited.
    store_closing: float = 3
    #: How long a failed job may take to find the checkpoint that the next attempt would resume from.
    resume_hint: float = 3
    #: How long a rank that an outer launcher is about to kill may take to find the checkpoint to resume from.
    urgent_resume_hint: float = 0.3

    # Limits on calls to SageMaker.
    #: How long one call of the SageMaker connector may take. Flyte waits 10 s, and then discards the answer.
    connector_call: float = 8
    #: How long a request to create a SageMaker job is retried while it is throttled or gets no answer.
    create_job: float = 600
    #: How long a SageMaker job's status may stay unreadable before the task fails.
    job_status: float = 3600


LIMITS = TimeLimits()
