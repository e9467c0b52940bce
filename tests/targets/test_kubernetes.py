import copy
from datetime import timedelta

import pytest
from flyteidl.core.tasks_pb2 import Resources as ResourcesMessage
from flyteidl.plugins.kubeflow import common_pb2
from flytekit import ImageSpec, PodTemplate, Resources, Secret, task
from flytekit.configuration import FastSerializationSettings
from flytekit.extras.accelerators import T4
from flytekit.image_spec.image_spec import ImageBuildEngine
from google.protobuf.json_format import MessageToDict
from kubernetes.client import V1Container, V1EnvVar, V1PodSpec, V1Toleration, V1VolumeMount

from flytekitplugins.distributed import Distributed, Kubernetes
from tests.rigs.templates import primary_container, pytorch_job, serialise


def train() -> int:
    return 1


def template_of(config, **options):
    return serialise(task(train, task_config=config, **options))


def pod_of(config, **options):
    return MessageToDict(template_of(config, **options).k8s_pod.pod_spec)


def pod_template(*containers, **spec):
    return PodTemplate(pod_spec=V1PodSpec(containers=list(containers), **spec))


def with_shm(name, path="/dev/shm"):
    return V1Container(name=name, image="example/image:1", volume_mounts=[V1VolumeMount(name="own", mount_path=path)])


@pytest.mark.parametrize("nnodes", [1, "1", "1:1"])
def test_one_host_is_a_plain_pod(nnodes):
    template = template_of(Distributed(nnodes=nnodes, nproc_per_node=8))
    assert (template.type, template.task_type_version) == ("python-task", 1)
    assert not template.custom.fields
    assert template.container.args[0] == "pyflyte-execute"


def test_no_hosts_are_refused():
    with pytest.raises(ValueError, match="nnodes must be a whole number of at least 1"):
        Distributed(nnodes=0)


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax", "mpi"])
def test_several_hosts_are_a_pytorch_job_for_every_framework(framework):
    template = template_of(Distributed(nnodes=3, framework=framework))
    job = pytorch_job(template)
    assert (template.type, template.task_type_version) == ("pytorch", 1)
    assert (job.worker_replicas.replicas, job.worker_replicas.common.replicas) == (3, 3)
    assert job.worker_replicas.common.restart_policy == common_pb2.RESTART_POLICY_NEVER
    assert not job.HasField("master_replicas")
    assert MessageToDict(job.elastic_config) == {
        "rdzvBackend": "c10d",
        "minReplicas": 3,
        "maxReplicas": 3,
        "nprocPerNode": 1,
    }
    assert MessageToDict(job.run_policy) == {"cleanPodPolicy": "CLEANPOD_POLICY_RUNNING"}


def test_an_elastic_job_asks_for_its_most_hosts():
    job = pytorch_job(template_of(Distributed(nnodes="2:4", nproc_per_node=8, max_restarts=3)))
    elastic = job.elastic_config
    assert job.worker_replicas.common.replicas == 4
    assert (elastic.min_replicas, elastic.max_replicas, elastic.nproc_per_node, elastic.max_restarts) == (2, 4, 8, 3)


def test_the_run_policy_is_in_whole_seconds_and_never_zero():
    target = Kubernetes(ttl_after_finished=0.2, active_deadline=timedelta(hours=1))
    policy = pytorch_job(template_of(Distributed(nnodes=2, target=target))).run_policy
    assert (policy.ttl_seconds_after_finished, policy.active_deadline_seconds) == (1, 3600)


def test_a_duration_that_the_run_policy_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="active_deadline must be at most 2147483647 seconds"):
        Kubernetes(active_deadline=timedelta.max)


def test_a_single_pod_gets_the_earlier_deadline():
    config = Distributed(target=Kubernetes(active_deadline=90))
    assert pod_of(config)["activeDeadlineSeconds"] == 90
    assert pod_of(config, pod_template=pod_template(active_deadline_seconds=60))["activeDeadlineSeconds"] == 60
    assert pod_of(config, pod_template=pod_template(active_deadline_seconds=600))["activeDeadlineSeconds"] == 90


@pytest.mark.parametrize(
    ("grace_period", "in_template", "expected"),
    [(timedelta(minutes=2), None, 130), (0, None, 10), (0.5, None, 11), (None, 300, 300), (50, 60, 60)],
)
def test_the_pod_outlives_the_grace_period(grace_period, in_template, expected):
    given = in_template and pod_template(termination_grace_period_seconds=in_template)
    pod = pod_of(Distributed(nnodes=2, grace_period=grace_period), pod_template=given)
    assert pod["terminationGracePeriodSeconds"] == expected


def test_a_template_that_would_cut_the_grace_period_short_is_explained():
    given = pod_template(termination_grace_period_seconds=45)
    with pytest.raises(ValueError, match=r"termination_grace_period_seconds=45.* 60 s.*raise it to 70"):
        template_of(Distributed(nnodes=2, grace_period=60), pod_template=given)


@pytest.mark.parametrize(
    ("options", "added"),
    [
        ({}, ("/dev/shm", "")),
        ({"shared_memory": "4Gi"}, ("/dev/shm", "4Gi")),
        ({"shared_memory": False}, ("", "")),
        ({"pod_template": pod_template(with_shm("primary"))}, ("", "")),
        ({"pod_template": pod_template(with_shm("primary", "/dev/shm/"))}, ("", "")),
        ({"pod_template": pod_template(with_shm("sidecar"))}, ("/dev/shm", "")),
    ],
)
def test_shared_memory_is_added_unless_the_user_has_chosen(options, added):
    memory = template_of(Distributed(nnodes=2), **options).extended_resources.shared_memory
    assert (memory.mount_path, memory.size_limit) == added


def test_two_shared_memory_mounts_are_refused():
    with pytest.raises(ValueError, match=r"shared_memory='1Gi' and a pod template that mounts /dev/shm"):
        template_of(Distributed(), shared_memory="1Gi", pod_template=pod_template(with_shm("primary")))


def test_the_usual_task_options_apply(monkeypatch):
    monkeypatch.setattr(ImageBuildEngine, "build", lambda image: None)
    image = ImageSpec(name="trainer", packages=["torch"])
    template = template_of(
        Distributed(nnodes=2),
        container_image=image,
        limits=Resources(gpu="4"),
        accelerator=T4,
        secret_requests=[Secret(group="hub", key="token")],
        environment={"NCCL_DEBUG": "INFO"},
        pod_template_name="gpu",
    )
    [limit] = template.container.resources.limits
    assert (limit.name, limit.value) == (ResourcesMessage.GPU, "4")
    assert template.container.image == image.image_name()
    assert template.extended_resources.gpu_accelerator.device == "nvidia-tesla-t4"
    assert template.security_context.secrets[0].key == "token"
    assert template.metadata.pod_template_name == "gpu"
    assert primary_container(template)[1]["NCCL_DEBUG"] == "INFO"


def test_a_users_template_applies_and_is_left_as_it_was():
    main = V1Container(name="main", env=[V1EnvVar(name="OWN", value="1")])
    spec = V1PodSpec(containers=[with_shm("sidecar"), main], tolerations=[V1Toleration(key="gpu")])
    given = PodTemplate(pod_spec=spec, primary_container_name="main", labels={"team": "a"})
    before = copy.deepcopy(given)
    trainer = task(train, task_config=Distributed(nnodes=2, grace_period=60), pod_template=given)
    fast = FastSerializationSettings(enabled=True, destination_dir="/root", distribution_location="s3://b/code.tar.gz")

    template = serialise(trainer, fast_serialization_settings=fast)

    pod = MessageToDict(template.k8s_pod.pod_spec)
    arguments, variables = primary_container(template)
    assert given == before
    assert [container["name"] for container in pod["containers"]] == ["main", "sidecar"]
    assert (pod["tolerations"], dict(template.k8s_pod.metadata.labels)) == ([{"key": "gpu"}], {"team": "a"})
    assert set(variables) == {"OWN", "FLYTE_DISTRIBUTED_CONFIG"}
    assert arguments[0] == "pyflyte-fast-execute" and arguments.count("pyflyte-execute") == 1
